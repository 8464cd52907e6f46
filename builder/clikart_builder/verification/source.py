"""`verify`: finds a bundle's source again, and compares the two."""

import os
from dataclasses import replace
from typing import Any

from clikart_builder.decoder.long_rope import with_long_rope
from clikart_builder.garbage import collecting_seldom
from clikart_builder.model_files import SourceError
from clikart_builder.sources.encoders import with_same_encoder
from clikart_builder.sources.find import resolve
from clikart_builder.sources.quantize import quantized_source
from clikart_builder.verification.compare import encoders_of, verify_bundle
from clikart_builder.verification.oracles import oracle_for
from clikart_builder.verification.report import Report
from clikart_trt.backends.choice import choose_backend
from clikart_trt.bundle import Bundle


@collecting_seldom()
def verify(
    bundle: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    quick: bool = False,
    trust_remote_code: bool = False,
    **load: Any,
) -> Report:
    """Checks a bundle's files, and compares it with `source`: by default, the one it names."""
    opened = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
    opened.check()
    backend = choose_backend(opened, backend)
    try:
        model = resolve(
            source or opened.manifest.source,
            adapter=adapter or opened.manifest.adapter,
            trust_remote_code=trust_remote_code,
        )
    except SourceError as error:
        if source or adapter:
            raise
        flags = "--source or --adapter" if opened.manifest.adapter else "--source"
        raise SourceError(f"{error} If the bundle's source has moved, give {flags}.") from error
    if quantizing := opened.manifest.quantizing:
        model = quantized_source(model, quantizing.element)
    built = opened.manifest.signature
    further = [output.name for output in built.further]
    decoder = model.decoder(outputs=further, embeddings=built.embedding_size > 0)
    if opened.manifest.long_rope:
        decoder = with_long_rope(decoder)
    # A bundle of format 1 keeps a single head.
    kept = tuple(output for output in decoder.signature.further if output.name in further)
    decoder = replace(decoder, signature=replace(decoder.signature, further=kept))
    if opened.manifest.encoder:
        decoder = with_same_encoder(
            decoder, model, opened.manifest.encoder_len, encoders_of(opened)
        )
    if decoder.signature != built or bool(decoder.encoder) != bool(opened.manifest.encoder):
        raise SourceError(
            f"{model.name} has other inputs or outputs than the model that {opened.path} was built "
            "from. Give that model as --source, or build again."
        )
    report = verify_bundle(
        opened, oracle_for(model, decoder, opened.manifest), backend=backend, quick=quick, **load
    )
    # Another exporter release writes other bytes for the same model, so this alone is no failure.
    changes = opened.manifest.ops if opened.manifest.amended else ()
    if not report.passed and model.fingerprint(decoder, changes) != opened.manifest.fingerprint:
        note = f"{model.name} has changed since the bundle was built from it."
        return replace(report, notes=(*report.notes, note))
    return report
