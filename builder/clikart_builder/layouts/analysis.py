"""Everything that can be known of a build without reading a weight. `inspect` shows it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from clikart_builder.decoder.load import DENSE_POSITIONS, Decoder
from clikart_builder.decoder.long_rope import with_long_rope
from clikart_builder.decoder.routers import first_routed
from clikart_builder.graph.recurrent import is_recurrent
from clikart_builder.layouts.concat import check_gathered_experts, concat_graph
from clikart_builder.layouts.config import declared_limit, reconcile
from clikart_builder.layouts.packed.match import ReadWeights
from clikart_builder.layouts.packed.pack import Packed, pack
from clikart_builder.layouts.profiles import DEFAULT_BATCH, default_kv, make_profiles
from clikart_builder.layouts.survey import NotPageable, Survey, past_limit_error
from clikart_builder.options import BuildOptions
from clikart_builder.sources.encoders import with_encoder
from clikart_builder.sources.find import Source
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops import AnyOp
from clikart_plugins.ops.base import Op
from clikart_plugins.state import Spec
from clikart_trt.bundle.manifest import cache_layers
from clikart_trt.bundle.signature import Signature
from clikart_trt.specs import KVSpecOptions, Layout, Limits, Profile


@dataclass(frozen=True)
class Analysis:
    decoder: Decoder
    layout: Layout
    model: ir.Model
    """The float32 graph to build: packed, or in the concat layout the decoder itself."""
    packed: Packed | None
    """With the graph's own attention. None only in the concat layout, if it cannot be paged."""
    ops: tuple[AnyOp, ...]
    """The ops to build. Attention may follow the config instead. Empty in the concat layout."""
    kv: tuple[KVSpecOptions, ...]
    limits: Limits
    profiles: tuple[Profile, ...]
    notes: tuple[str, ...] = ()

    @property
    def signature(self) -> Signature:
        return self.decoder.signature

    @property
    def layers(self) -> Sequence[Spec]:
        return cache_layers(self.layout, self.signature, self.ops)

    @property
    def weights(self) -> Mapping[int, ReadWeights]:
        """Those that the ops own."""
        return self.packed.weights if self.packed and self.ops else {}

    @property
    def first_routed(self) -> int | None:
        return first_routed(self.decoder)

    @property
    def amended(self) -> bool:
        return bool(self.packed and self.ops and self.ops != self.packed.ops)


def analyze(source: Source, options: BuildOptions, text: Sequence[int] = ()) -> Analysis:
    """`text` is as for `with_encoder`."""
    decoder = source.decoder(follow_graph=options.follow == "graph", outputs=options.outputs)
    if options.long_rope:
        decoder = with_long_rope(decoder)
    decoder = with_encoder(decoder, source, options.encoder_len, text)
    try:
        return _analyze(source, decoder, options.layout or "paged", options)
    except NotPageable as error:
        if any(map(is_recurrent, decoder.model.graph)):  # The concat layout is no way out.
            raise ClikartError(f"The model cannot be paged: {error.cause}.") from error
        if options.layout or not decoder.signature.has_encoder:
            raise
        note = f"The layout is concat, since the model cannot be paged: {error.cause}."
        return replace(_analyze(source, decoder, "concat", options), notes=(note,))


def _analyze(source: Source, decoder: Decoder, layout: Layout, options: BuildOptions) -> Analysis:
    signature, follow, batch = decoder.signature, options.follow, options.batch
    if layout == "concat" and any(map(is_recurrent, decoder.model.graph)):
        raise ClikartError(
            "The model has recurrent layers, which TensorRT has no operator for, so the concat "
            "layout cannot run them. Build it with --layout paged."
        )
    table = None
    with suppress(NotPageable):
        table = Survey(decoder.model, signature, max_seq_len=0).position_limit()
    model_limit = min(filter(None, (table, declared_limit(source.config))), default=None)
    if (ranges := options.ranges) is None:
        fixed = signature.tokens.dims[0]
        usual = fixed if isinstance(fixed, int) and layout == "concat" else DEFAULT_BATCH
        ranges = (default_kv(model_limit, usual if batch is None else batch),)

    def profiles(ops: Sequence[Op]) -> tuple[Limits, tuple[Profile, ...]]:
        sizes = {"max_tokens": options.max_tokens, "encoder_len": decoder.encoder_len}
        return make_profiles(ranges, layout, signature, ops, **sizes, model_limit=model_limit)

    longest = profiles(())[0].max_seq_len
    if table is not None and longest > table:
        cause = f"the model's positions end at {table:,}"
        if DENSE_POSITIONS in decoder.model.graph.initializers:
            cause = (
                f"the model's sparse attention is built as dense, which it equals up to {table:,}"
            )
        raise past_limit_error(f"The range reaches {longest:,} tokens, but {cause}.", table)
    if layout != "concat":
        packed = pack(decoder, longest)
        ops = reconcile(packed.ops, decoder, longest, follow)
        return Analysis(decoder, layout, packed.model, packed, ops, ranges, *profiles(ops))
    if follow == "config":
        raise ClikartError("`--follow config` changes attention, so it needs a packed layout.")
    try:
        packed = pack(decoder, longest)
    except ClikartError:
        model = concat_graph(decoder, longest, pageable=False)
        return Analysis(decoder, layout, model, None, (), ranges, *profiles(()))
    check_gathered_experts(packed.ops, profiles(())[0])
    reconcile(packed.ops, decoder, longest, follow)  # It may have lost its window too.
    model = concat_graph(decoder, longest, pageable=True)
    return Analysis(decoder, layout, model, packed, (), ranges, *profiles(()))
