"""What plans ask of a GPU, read from TensorRT's build log: an engine's own figures need a GPU."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.base import Op
from clikart_trt.backends import host
from clikart_trt.bundle.manifest import Cost
from clikart_trt.bundle.program import TOKENS
from clikart_trt.specs import Profile

# A TensorRT-RTX plan is meant for any RTX card, and the largest GeForce, the 5090, has this much.
LARGEST_GEFORCE_BYTES = 32 << 30

_TOTAL = re.compile(r"Total (Activation|Weights) Memory: (\d+)")
_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+).*", re.MULTILINE)
_PROFILE = re.compile(r"\[profile (\d+)\]")
# The kernels of one compiled subgraph are named "..._myl<subgraph>_<kernel>".
_SUBGRAPH = re.compile(r"_myl(\d+)_\d+$")
_NO_LAUNCH = {"shape_call", "signal", "wait", "NoOp", "Constant"}


@dataclass(frozen=True)
class PlanCost:
    weight_bytes: int
    scratch_bytes: tuple[int, ...]
    """For each profile, as are `kernels`. A plugin counts as one kernel."""
    kernels: tuple[int, ...]


class BuildLog:
    """Keeps the figures among the messages of one build at DETAILED profiling verbosity."""

    def __init__(self) -> None:
        self._totals: dict[str, list[int]] = defaultdict(list)
        self._kernels: Counter[int] | None = None

    def read(self, message: str) -> None:
        if total := _TOTAL.match(message):
            self._totals[total[1]].append(int(total[2]))
        elif message.startswith("Layers:"):
            self._kernels = _kernels_by_profile(message)

    def cost(self, profiles: int) -> PlanCost | None:
        """None if this TensorRT words its log otherwise."""
        weights, scratch = self._totals["Weights"], self._totals["Activation"]
        if self._kernels is None or not weights or len(scratch) != profiles:
            return None
        kernels = tuple(self._kernels[profile] for profile in range(profiles))
        return PlanCost(weights[-1], tuple(scratch), kernels)


def _kernels_by_profile(layers: str) -> Counter[int]:
    """Past the first profile, names carry "[profile N]", though not in every kernel's line."""
    groups = defaultdict(list)
    for index, layer in enumerate(_LAYER.finditer(layers)):
        subgraph = _SUBGRAPH.search(layer[1])
        groups[subgraph[1] if subgraph else index].append(layer)
    kernels: Counter[int] = Counter()
    for group in groups.values():
        marked = (int(found[1]) for layer in group if (found := _PROFILE.search(layer[0])))
        kernels[next(marked, 0)] += sum(layer[2] not in _NO_LAUNCH for layer in group)
    return kernels


def total_cost(
    plans: Sequence[PlanCost | None], profiles: Sequence[Profile], ops: Sequence[Op]
) -> Cost | None:
    """The cost of a program's plans and ops together. A lone plan holds its ops as plugins."""
    known = [plan for plan in plans if plan is not None]
    if len(known) < len(plans):
        return None
    decode = next((i for i, profile in enumerate(profiles) if profile.kind == "decode"), 0)
    theirs = sum(plan.kernels[decode] for plan in known) - (len(ops) if len(known) == 1 else 0)
    return Cost(
        weight_bytes=sum(plan.weight_bytes for plan in known) + sum(op.weight_bytes for op in ops),
        # All contexts share one buffer, since they never run at the same time.
        scratch_bytes=max(max(plan.scratch_bytes) for plan in known),
        kernels_per_step=theirs + sum(op.decode_launches for op in ops),
    )


def check_scratch(plan: PlanCost, profiles: Sequence[Profile], backend: str) -> None:
    """Refuses a plan whose scratch memory alone exceeds the GPUs that it is for."""
    gpu = None if host.obstacle(backend) else host.current_gpu()
    room, owner = LARGEST_GEFORCE_BYTES, "the largest GeForce RTX card"
    if gpu and (backend == host.TENSORRT or gpu.memory_bytes > room):
        room, owner = gpu.memory_bytes, f"the {gpu}"
    over = [
        (profile.kind == "decode", size, profile)
        for size, profile in zip(plan.scratch_bytes, profiles, strict=True)
        if size > room
    ]
    if not over:
        return
    # Where even a decode step is too large, fewer tokens in a prefill step would not help.
    decode, size, profile = max(over, key=lambda found: found[:2])
    most = {name: points[-1] for name, points in profile.dims.items()}
    if TOKENS in most:
        step = f"{most[TOKENS]:,} tokens"
        # Scratch grows with the tokens. Three quarters of the GPU are left for weights and cache.
        fewer = 1 << max(1, most[TOKENS] * room // (4 * size)).bit_length() - 1
        lower = f"--max-tokens to {fewer} or less, and --batch to no more than that"
    elif "batch" not in most:
        step, lower = "the encoder", "--encoder-len"
    else:
        step = f"{most['batch']:,} sequences of {most['new']:,} new tokens"
        lower = "--batch or --past-len" if decode else "--max-tokens, --batch or --past-len"
    raise ClikartError(
        f"A {profile.kind} step of {step} needs {decimal(size)} of scratch memory on {backend}, "
        f"and {owner} has {decimal(room)} in all. Lower {lower}."
    )
