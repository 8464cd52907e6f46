"""The whole path of a build."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from clikart_builder.decoder.oracle import encoder_samples
from clikart_builder.encoder.samples import decoder_samples
from clikart_builder.footprint import Footprint, footprint_of
from clikart_builder.garbage import collecting_seldom
from clikart_builder.layouts.analysis import Analysis, analyze
from clikart_builder.layouts.profiles import kv_input_specs
from clikart_builder.options import BuildOptions
from clikart_builder.precision.samples import PROSE, sample_sequences
from clikart_builder.progress import Progress
from clikart_builder.sources.encoders import with_encoder
from clikart_builder.sources.find import Source, resolve
from clikart_builder.sources.quantize import QuantizedSource, quantized_source
from clikart_builder.targets.artifacts import ArtifactMaker
from clikart_builder.targets.gpus import named_targets
from clikart_builder.targets.plans import backends_for_host
from clikart_builder.targets.reuse import Reuse
from clikart_builder.verification.compare import compare
from clikart_builder.verification.oracles import oracle_for
from clikart_builder.verification.quantizing import measure_quantizing
from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host
from clikart_trt.bundle import Bundle, BundleWriter
from clikart_trt.bundle.manifest import Manifest, Quantizing
from clikart_trt.bundle.weights import write_weights
from clikart_trt.check import probe
from clikart_trt.check.answers import at_rows, lengths_of
from clikart_trt.check.schedule import schedule
from clikart_trt.check.stand_ins import number_count, with_embeddings
from clikart_trt.specs import KVSpecOptions, ShapeProfile

_TOKENIZER = "tokenizer"


def generate_kv_input_specs(
    model: str | os.PathLike[str],
    kv: KVSpecOptions | None = None,
    *,
    encoder_len: int | None = None,
) -> dict[str, ShapeProfile]:
    """The shapes of each detected KV input of `model`, at the batch and past lengths of `kv`."""
    source = resolve(model)
    decoder = with_encoder(source.decoder(), source, encoder_len)
    return kv_input_specs(decoder.signature, kv or KVSpecOptions(), decoder.encoder_len)


@collecting_seldom()
def build(model: str | os.PathLike[str], out: str | os.PathLike[str], **settings: Any) -> Bundle:
    """Builds an .onnx file, a folder or a Hugging Face id into the bundle `out`.

    `settings` are the fields of `BuildOptions`. If this raises, `out` is as it was.
    """
    options = BuildOptions(**settings)
    backends, show = backends_for_host(options.backend), Progress(options.progress)
    for name in backends:
        named_targets(options.gpu, name)
    with BundleWriter(out) as writer:
        with show.stage("Find the model"):
            source = resolve(
                model, adapter=options.adapter, trust_remote_code=options.trust_remote_code
            )
        options = replace(options, adapter=source.adapter)
        for note in source.checkpoint.notes if source.checkpoint else ():
            show.say(note)
        if source.checkpoint:
            _announce(footprint_of(source), options, backends, writer.folder, show)
        if options.quantize:
            with show.stage(f"Quantize to {options.quantize}", passes=1):
                source = quantized_source(source, options.quantize)
        tokenizer = source.save_tokenizer(writer.folder / _TOKENIZER)
        title = "Export, detect and rewrite" if source.checkpoint else "Detect and rewrite"
        with show.stage(title, passes=6):
            analysis = analyze(source, options, tokenizer.encode(PROSE) if tokenizer else ())
        if not source.checkpoint:
            _announce(footprint_of(analysis), options, backends, writer.folder, show)
        options, encoder = replace(options, layout=analysis.layout), analysis.decoder.encoder
        for op in analysis.ops if backends != [host.CPU] else ():
            op.check_supported()
        show.estimate(analysis, options.dtype)
        with show.stage("Run the source", passes=3):
            samples = _run_source(source, analysis, tokenizer)
            thin = samples._replace(answers=list(map(probe.thinned, samples.answers)))
            thin.write(writer.folder / probe.FILE)
        quantizing = _quantizing(source, analysis, samples, tokenizer, show)
        fingerprint = source.fingerprint(analysis.decoder, analysis.ops if analysis.amended else ())
        reuse = Reuse.of(source.name, fingerprint, analysis, samples, writer.target)
        with show.stage("Check the rewrite and measure ranges", passes=2):
            calibration = reuse.calibration(analysis, samples)
        for index, read in analysis.weights.items():
            write_weights(writer.folder, index, read())
        maker = ArtifactMaker(
            analysis, calibration.ranges, samples, reuse, options, writer.folder, show
        )
        manifest = Manifest(
            source=source.name,
            adapter=source.adapter,
            quantizing=quantizing,
            fingerprint=fingerprint,
            build_options=options.flags(analysis.kv),
            layout=analysis.layout,
            kv=analysis.kv,
            limits=analysis.limits,
            profiles=analysis.profiles,
            signature=analysis.signature,
            ops=analysis.ops,
            encoder=encoder.signature if encoder else None,
            amended=analysis.amended,
            long_rope=options.long_rope,
            mixes_tokens=calibration.mixes_tokens,
            first_routed=analysis.first_routed,
            kv_amax=calibration.kv_amax,
            fp8_rounding=calibration.fp8_rounding,
            probe=probe.FILE,
            artifacts={name: maker.make(name) for name in backends},
            tokenizer=_TOKENIZER if tokenizer is not None else None,
            eos_token_ids=source.end_tokens(tokenizer),
            sampling_defaults=source.sampling_defaults,
        )
        bundle = writer.seal(manifest)
        for name in backends if options.verify else ():
            _verify(bundle, samples, name, show)
    show.say(f"Wrote {bundle.path}")
    return bundle


def _announce(
    size: Footprint, options: BuildOptions, backends: list[str], folder: Path, show: Progress
) -> None:
    show.weights = size.values
    show.say(size.describe(options, backends))
    size.require_disk(options, backends, folder)


def _run_source(source: Source, analysis: Analysis, tokenizer: Any) -> probe.Probe:
    """Once, for calibration, for the rounding, for the build's own check and for the bundle's."""
    signature, needed = analysis.signature, lengths_of(schedule(analysis, quick=True))
    longest, texts = analysis.limits.max_seq_len, tokenizer if signature.id_count else None
    tokens = sample_sequences(texts, number_count(signature), needed, longest)
    tokens[len(needed) - 1] = with_embeddings(signature, tokens[len(needed) - 1])
    if encoder := analysis.decoder.encoder:
        tokens = decoder_samples(tokens, encoder.signature)
    answers = oracle_for(source, analysis.decoder, analysis).run(tokens)
    return probe.Probe(tokens, answers, encoder_samples(analysis.decoder))


def _quantizing(
    source: Source, analysis: Analysis, samples: probe.Probe, tokenizer: Any, show: Progress
) -> Quantizing | None:
    if not isinstance(source, QuantizedSource):
        return None
    is_text = tokenizer is not None and analysis.signature.id_count
    tokens = samples.tokens[0][: len(tokenizer.encode(PROSE)) if is_text else None]
    with show.stage("Run the source as it was", passes=1):
        cost = measure_quantizing(source, analysis, tokens, samples.answers[0].logits)
    show.say(
        f"On {cost.tokens} {'tokens of text' if is_text else 'random tokens'}, {cost.element} has "
        f"a KL divergence of {cost.divergence:.3g} from the source, and the same top token for "
        f"{cost.agreement:.0%}."
    )
    return cost


def _verify(bundle: Bundle, samples: probe.Probe, backend: str, show: Progress) -> None:
    if obstacle := host.obstacle(backend):
        show.say(f"Not run on {backend}. {obstacle} Its first load there checks it.")
        return
    rounds = schedule(bundle.manifest, quick=True)
    with show.stage(f"Compare {backend} with the source", len(rounds)):
        expected = at_rows(samples.answers, rounds)
        report = compare(bundle, rounds, samples.tokens, expected, backend=backend)
    if not report.passed:
        raise ClikartError(
            f"On {backend} the bundle differs from the source, so it was not written.\n{report}"
        )
