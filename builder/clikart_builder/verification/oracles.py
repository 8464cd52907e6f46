"""What a bundle is compared with."""

from dataclasses import replace

from clikart_builder.decoder.load import Decoder
from clikart_builder.decoder.oracle import Oracle, Reference
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.layouts.packed.pack import pack
from clikart_builder.layouts.packed.run import PackedRun
from clikart_builder.sources.find import Source
from clikart_builder.verification.transformers_oracle import TransformersOracle
from clikart_trt.bundle.manifest import Manifest


def oracle_for(source: Source, decoder: Decoder, built: Analysis | Manifest) -> Reference:
    """The source, or for a bundle that follows `config.json`, the source amended likewise."""
    if source.checkpoint is not None and not (built.amended or decoder.long_rope):
        return TransformersOracle(source.checkpoint, decoder)
    if not built.amended:
        return Oracle(decoder)
    return PackedRun(replace(pack(decoder, built.limits.max_seq_len), ops=built.ops))
