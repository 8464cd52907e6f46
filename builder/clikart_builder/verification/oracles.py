"""What a bundle is compared with."""

from dataclasses import replace

from clikart_builder.decoder.load import Decoder
from clikart_builder.decoder.oracle import Oracle, Reference
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.layouts.packed.pack import pack
from clikart_builder.layouts.packed.run import PackedRun
from clikart_trt.bundle.manifest import Manifest


def oracle_for(decoder: Decoder, built: Analysis | Manifest) -> Reference:
    """The source, or for a bundle that follows `config.json`, the source amended likewise."""
    if not built.amended:
        return Oracle(decoder)
    return PackedRun(replace(pack(decoder, built.limits.max_seq_len), ops=built.ops))
