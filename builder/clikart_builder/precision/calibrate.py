"""Runs the rewritten graph once with its weights, before anything is built from it.

The run measures the ranges that choose the precision, checks that no op outside attention mixes
tokens, and compares the logits with the source's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.decoder.load import Decoder
from clikart_builder.decoder.oracle import Oracle, empty_state, encoder_results, step_feeds
from clikart_builder.graph.edit import FLOAT, dependents, name_of, op, reads, tidy
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.graph.trace import describe
from clikart_builder.layouts.analysis import Analysis
from clikart_builder.layouts.packed.cross_keys import KeysAndValues
from clikart_builder.layouts.packed.finish import token_axis
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.layouts.packed.pieces import Piece
from clikart_builder.layouts.packed.run import Arrays, PackedRun
from clikart_builder.layouts.survey import NotPageable
from clikart_builder.precision.convert import is_narrowed
from clikart_builder.precision.error import rounding_of
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.base import DOMAIN, Op
from clikart_trt.bundle import program as names
from clikart_trt.bundle.feeds import control_feeds
from clikart_trt.bundle.manifest import Rounding
from clikart_trt.bundle.signature import Signature
from clikart_trt.cache.snapshot import FP8, fp8_scale
from clikart_trt.check.answers import Answer, Sequences, all_logits, token_errors
from clikart_trt.check.routers import routed_errors
from clikart_trt.check.stand_ins import embedding_feeds

_AGREEMENT = 1e-3
"""Of the largest logit. Two float32 runs of one model differ by about 1e-6 of it."""
_INDEPENDENCE = 1e-4
"""Of a tensor's largest element. Quantizing by the batch's range moves it by about 4e-3."""


@dataclass(frozen=True)
class Calibration:
    ranges: dict[str, float]
    """By name, the largest magnitude of each value that may become 16-bit."""
    kv_amax: tuple[tuple[float, float], ...] = ()
    fp8_rounding: Rounding | None = None
    mixes_tokens: bool = False
    """A concat graph's logits may depend on a sequence's neighbours or padding."""


def calibrate(analysis: Analysis, tokens: Sequences, expected: Sequence[Answer]) -> Calibration:
    """`expected` are the source's answers to `tokens`."""
    decoder, packed, longest = analysis.decoder, analysis.packed, analysis.limits.max_seq_len
    if analysis.layout == "concat" or packed is None:
        return _calibrate_concat(analysis, tokens, expected)
    routed = analysis.first_routed is not None
    if analysis.amended:  # Then `expected` come from this very graph, and prove nothing of it.
        _compare(PackedRun(packed).run(tokens[-1:]), Oracle(decoder).run(tokens[-1:]), routed)
    run = _CheckedRun(replace(packed, ops=analysis.ops), longest)
    *answers, with_fp8 = run.run([*tokens, tokens[0]])
    _compare(answers, expected, routed)
    kv_amax = tuple(
        (max(_largest(a.keys[i]) for a in answers), max(_largest(a.values[i]) for a in answers))
        for i in range(len(with_fp8.keys))
    )
    for index, samples in run.cross.items():
        keys, values = torch.cat(samples, dim=1).numpy()
        kv_amax += ((_largest(keys), _largest(values)),)
        (query,) = analysis.ops[index].tensor_names(index, ["q"])  # The keys take its type.
        run.ranges[query] = max(run.ranges.get(query, 0.0), *kv_amax[-1])
    return Calibration(run.ranges, kv_amax, rounding_of([with_fp8], answers[:1], routed))


def _calibrate_concat(
    analysis: Analysis, sequences: Sequences, expected: Sequence[Answer]
) -> Calibration:
    decoder, model, max_seq_len = analysis.decoder, analysis.model, analysis.limits.max_seq_len
    signature, packed = decoder.signature, analysis.packed
    batch, new = signature.tokens.dims[:2]
    tokens = [token for sequence in sequences for token in sequence][:max_seq_len]
    ids = np.resize(tokens, (_fixed(batch, 1), _fixed(new, len(tokens))))
    few = ids[:, : _fixed(new, 2)]
    first = expected[0].at(slice(8))
    _compare(Oracle(decoder, model).run([tokens[:8]]), [first], analysis.first_routed is not None)

    model = tidy(model)
    inputs = {value.name: value for value in model.graph.inputs}
    data = dependents(model.graph, [inputs[signature.tokens.name]], shapes=False)
    peaks = peaks_around(model.graph, data, model.graph.outputs)
    feeds = step_feeds(signature, ids, 0, ids.shape[1]) | empty_state(
        signature, *ids.shape, encoded=encoder_results(decoder)[0]
    )
    evaluate = Evaluator(model.graph.inputs, list(peaks.values()), model.opset_imports)
    results = evaluate({inputs[name]: array for name, array in feeds.items()})
    ranges = {name: float(results[peak]) for name, peak in peaks.items()}
    for name, array in encoder_results(decoder)[0].items():
        ranges[name] = _largest(array)
    mixes = _mixes_tokens(decoder, packed, tokens, max_seq_len)
    return Calibration(ranges, mixes_tokens=mixes or _sees_padding(signature, model, few))


def _sees_padding(signature: Signature, model: ir.Model, ids: np.ndarray) -> bool:
    """With a mask and per-sequence positions, the runtime pads short pasts on the left."""
    positions = [tensor for tensor in signature.having("positions") if len(tensor.dims) == 2]
    grows = "past" in signature.having("key")[0].dims
    if not (grows and positions and signature.having("mask", "pair_mask")):
        return False
    logits = next(value for value in model.graph.outputs if value.name == signature.outputs[0].name)
    evaluate = Evaluator(model.graph.inputs, [logits], model.opset_imports)

    def run(padding: int) -> np.ndarray:
        counting = np.indices((len(ids), padding + ids.shape[1]))[1] - padding
        feeds = control_feeds(signature, ids, counting[:, padding:], counting >= 0, padding)
        feeds |= embedding_feeds(signature, ids)
        feeds |= empty_state(signature, len(ids), ids.shape[1], padding)
        return evaluate({value: feeds[name_of(value)] for value in model.graph.inputs})[logits]

    alone = run(0)
    return not _largest(run(2) - alone) <= _AGREEMENT * _largest(alone)


def _mixes_tokens(decoder: Decoder, packed: Packed | None, tokens: list[int], longest: int) -> bool:
    """A decoder is taken to, unless it passes the same proofs as a paged one."""
    if decoder.signature.has_encoder:
        return False
    if packed is None:
        return True
    try:
        _CheckedRun(packed, longest).run([tokens[:16]] * 2)
    except NotPageable:
        return True
    return False


class _CheckedRun(PackedRun):
    """Its last sequence gets the keys and values that an FP8 cache would hold."""

    def __init__(self, packed: Packed, max_seq_len: int) -> None:
        super().__init__(packed)
        self.max_seq_len = max_seq_len
        self.data = dependents(self.model.graph, self.model.graph.inputs[:1], shapes=False)
        self.ranges: dict[str, float] = {}

    def run_op(
        self, op: Op, inputs: list[torch.Tensor], lengths: list[int], **owned: Any
    ) -> list[torch.Tensor]:
        for index in (*map(op.inputs.index, op.stored), *range(len(op.inputs), len(inputs))):
            inputs[index] = inputs[index].clone()
            last, scale = inputs[index][-lengths[-1] :], fp8_scale(_largest(inputs[index].numpy()))
            last.copy_((last / scale).to(FP8).float() * scale)
        return super().run_op(op, inputs, lengths, **owned)

    def narrow(self, name: str, value: torch.Tensor) -> torch.Tensor:
        self.ranges[name] = max(self.ranges.get(name, 0.0), _largest(value.numpy()))
        return value

    def run_cross(
        self, op: Op, queries: Sequence[torch.Tensor], keys: list[KeysAndValues]
    ) -> torch.Tensor:
        scales = torch.tensor([fp8_scale(_largest(part.numpy())) for part in keys[-1]]).view(
            2, 1, 1, 1
        )
        return super().run_cross(
            op, queries, [*keys[:-1], (keys[-1] / scales).to(FP8).float() * scales]
        )

    def run_piece(self, piece: Piece, arrays: Arrays) -> Arrays:
        into_ops = (v for v in piece.outputs if any(n.domain == DOMAIN for n in v.consumers()))
        peaks = peaks_around(piece.nodes, self.data, into_ops)
        outputs = [*piece.outputs, *peaks.values()]
        evaluate = Evaluator(piece.inputs, outputs, self.model.opset_imports)
        results = evaluate(arrays)
        for name, peak in peaks.items():
            self.ranges[name] = max(self.ranges.get(name, 0.0), float(results.pop(peak)))
        if self.first_moved(piece, piece.outputs, evaluate, arrays, results) is not None:
            inner = [v for node in piece.nodes for v in node.outputs if token_axis(v) is not None]
            evaluate = Evaluator(piece.inputs, inner, self.model.opset_imports)
            moved = self.first_moved(piece, inner, evaluate, arrays, evaluate(arrays))
            node = moved.producer() if moved else None
            assert node is not None
            raise NotPageable(
                f"outside attention, {describe(node)} mixes tokens: its result for one token "
                "changes with the tokens packed beside it"
            )
        return results

    def first_moved(
        self, piece: Piece, watched: list[ir.Value], run: Evaluator, arrays: Arrays, whole: Arrays
    ) -> ir.Value | None:
        """Runs a few tokens again: reordered, and beside one at the last position."""
        first = piece.inputs[0]
        count = arrays[first].shape[token_axis(first) or 0]
        picked = np.array([count - 1, count // 3, count // 2, 0])
        feeds = {value: arrays[value].take(picked, token_axis(value)) for value in piece.inputs}
        for value, array in feeds.items():
            if value.name == names.POSITION_IDS:
                array[-1] = self.max_seq_len - 1
            elif value.name == names.LOGIT_ROWS:
                array[:] = np.arange(len(picked))
        again = run(feeds)
        for value in watched:
            before = whole[value].take(picked[:-1], token_axis(value)).astype(np.float32)
            after = again[value].take(range(len(picked) - 1), token_axis(value))
            if _largest(after - before) > _INDEPENDENCE * _largest(before):
                return value
        return None


def peaks_around(
    nodes: Iterable[ir.Node], data: set[ir.Value], also: Iterable[ir.Value]
) -> dict[str, ir.Value]:
    """New values that hold the largest magnitudes around each product, and of `also`."""
    around = (v for n in nodes if is_narrowed(n, data) for v in (*reads(n), *n.outputs))
    peaks = {}
    for value in dict.fromkeys((*around, *also)):
        if value in data and value.dtype == FLOAT:
            peaks[name_of(value)] = peak = op.ReduceMax(op.Abs(value), keepdims=0)
            peak.dtype = FLOAT
    return peaks


def _compare(ours: Sequence[Answer], source: Sequence[Answer], routed: bool) -> None:
    if np.isnan(all_logits(source)).any() or np.isposinf(all_logits(source)).any():
        raise ClikartError("The source model's own logits are not finite.")
    # Even float32 tips a router now and then.
    error = (
        routed_errors(ours, source).untipped(slice(None))
        if routed
        else token_errors(ours, source).max()
    )
    if error > _AGREEMENT:
        raise ClikartError(
            f"The rewritten graph's logits differ from the source model's by {error:.2g} of the "
            "largest, so nothing was built. Please report the model."
        )


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0))


def _fixed(dim: int | str, otherwise: int) -> int:
    return dim if isinstance(dim, int) else otherwise
