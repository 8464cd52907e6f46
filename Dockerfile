# A GPU deployment. The host needs an NVIDIA driver of release 580 or later and the NVIDIA Container
# Toolkit. CUDA, NVRTC and TensorRT come from wheels, so the image needs no CUDA base.
#
#   docker build -t clikart-trt .
#   docker run --gpus all -v clikart:/data clikart-trt build HuggingFaceTB/SmolLM2-135M-Instruct -o bundle
#   docker run --gpus all -v clikart:/data -p 8000:8000 -e CLIKART_API_KEY clikart-trt
#
# Plans are tied to the GPU and the TensorRT release, so build them with the image that serves them.
FROM python:3.12-slim

# "rtx" gives TensorRT-RTX instead.
ARG TENSORRT=tensorrt
# Triton, which runs experts and recurrent layers, compiles its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md /src/
COPY clikart_trt /src/clikart_trt
COPY plugins /src/plugins
COPY builder /src/builder
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${TENSORRT},serve]" \
    && useradd --create-home --home-dir /data clikart

USER clikart
WORKDIR /data
VOLUME /data
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility ORT_DISABLE_TELEMETRY=1
EXPOSE 8000
ENTRYPOINT ["clikart-trt"]
# The server refuses to listen beyond loopback without an API key.
CMD ["serve", "bundle", "--host", "0.0.0.0", "--port", "8000"]
