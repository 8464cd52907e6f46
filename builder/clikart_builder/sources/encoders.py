"""Finds the encoder of a source's decoder: in its checkpoint, or in an ONNX file beside it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from clikart_builder.decoder.load import Decoder
from clikart_builder.encoder import optimum
from clikart_builder.encoder.load import encoder_of
from clikart_builder.encoder.samples import sample_inputs
from clikart_builder.graph.files import read_model
from clikart_builder.model_files import read_json
from clikart_builder.sources.exports import ENCODER, exported
from clikart_builder.sources.find import Source
from clikart_builder.sources.generation_config import start_tokens
from clikart_trt.bundle.signature import Signature
from clikart_trt.check.answers import EncoderInputs
from clikart_trt.specs import DEFAULT_ENCODER_LEN, SpecError


def with_encoder(
    decoder: Decoder, source: Source, encoder_len: int | None, text: Sequence[int] = ()
) -> Decoder:
    """A decoder whose own file was named stays alone, and takes its encoder's output.

    `text` is tokenized prose, for the samples of an encoder of text.
    """
    signature, files = decoder.signature, decoder.files
    if encoder_len is not None and encoder_len < 1:
        raise SpecError(f"encoder_len must be at least 1, not {encoder_len}.")
    if not signature.has_encoder:
        return decoder
    beside = None if Path(source.name).is_file() else source.onnx
    if source.checkpoint is not None:
        graph = exported(source.name, source.checkpoint, ENCODER)
    elif beside and (pair := optimum.encoder_files(beside)):
        graph, more = optimum.joined(*pair, signature)
        files = list(dict.fromkeys([*files, *more]))
    elif beside and (own := _own_encoder(beside.with_name(ENCODER), signature)):
        graph, files = own[0], [*files, *own[1]]
    else:
        fixed = [tensor.dims[tensor.length_axis] for tensor in signature.having("cross_key")]
        usual = next((size for size in fixed if isinstance(size, int)), None)
        return replace(decoder, encoder_len=usual or encoder_len or DEFAULT_ENCODER_LEN)
    stated = (read_json(folder / "generation_config.json") for folder in source.folders)
    start = start_tokens(source.name, source.config, next(filter(None, stated), {}))
    encoder = encoder_of(graph, signature, source.config, encoder_len=encoder_len, start=start)
    encoder = replace(encoder, samples=sample_inputs(encoder.signature, text))
    return replace(decoder, files=files, encoder=encoder, encoder_len=encoder.longest)


def with_same_encoder(
    decoder: Decoder, source: Source, encoder_len: int | None, samples: Sequence[EncoderInputs]
) -> Decoder:
    """With the `samples` of an earlier build, to compare the two."""
    decoder = with_encoder(decoder, source, encoder_len)
    return replace(decoder, encoder=decoder.encoder and replace(decoder.encoder, samples=samples))


def _own_encoder(path: Path, decoder: Signature) -> tuple[ir.Model, list[Path]] | None:
    """As `export` writes it: with one input, and the decoder's encoder inputs as its outputs."""
    if not path.is_file():
        return None
    graph, files = read_model(path)
    wanted = {
        tensor.name for tensor in decoder.having("cross_key", "cross_value", "encoder_states")
    }
    fits = len(graph.graph.inputs) == 1 and wanted == {value.name for value in graph.graph.outputs}
    return (graph, files) if fits else None
