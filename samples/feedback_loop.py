"""Exports a decoder of your own that has no vocabulary, and feeds its output back as its input.

    python samples/feedback_loop.py [FOLDER]

The model reads and predicts frames of floats, as speech synthesis and robot policies do. A second
head says when to stop. The bundle's rollout is compared with the PyTorch module's.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from clikart_builder import build
from clikart_trt import KVSpecOptions, Runtime

FRAME, HIDDEN, HEADS, LAYERS = 24, 64, 2, 2
SIZE = HIDDEN // HEADS


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN))
        self.out = nn.Linear(HIDDEN, HIDDEN)
        self.mlp = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, HIDDEN), nn.GELU())

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> list[Tensor]:
        batch, new, _ = x.shape
        q, k, v = self.qkv(x).view(batch, new, 3 * HEADS, SIZE).transpose(1, 2).split(HEADS, 1)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        scores = (q @ keys.transpose(2, 3) * SIZE**-0.5).masked_fill(~seen, -1e9)
        x = x + self.out((scores.softmax(-1) @ values).transpose(1, 2).reshape(batch, new, HIDDEN))
        return [x + self.mlp(x), keys, values]


class FrameDecoder(nn.Module):
    """Takes frames `[batch, new, FRAME]`, and each layer's past keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.read, self.places = nn.Linear(FRAME, HIDDEN), nn.Embedding(128, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(HIDDEN)
        self.predict, self.stop = nn.Linear(HIDDEN, FRAME), nn.Linear(HIDDEN, 1)

    def forward(self, frames: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        columns = torch.arange(past[0].shape[2] + frames.shape[1])
        positions = columns[past[0].shape[2] :]
        x, present = self.read(frames) + self.places(positions), []
        for block, keys, values in zip(self.blocks, past[::2], past[1::2], strict=True):
            x, *kept = block(x, keys, values, columns <= positions[:, None])
            present += kept
        x = self.norm(x)
        return self.predict(x), self.stop(x).sigmoid(), *present


def empty_past(batch: int, length: int = 0) -> list[Tensor]:
    return [torch.zeros(batch, HEADS, length, SIZE) for _ in range(2 * LAYERS)]


def export(model: nn.Module, path: Path, outputs: list[str]) -> None:
    """Any names do. The batch, the new frames and the past must be dynamic."""
    past, present = ([f"{name}{i}" for i in range(2 * LAYERS)] for name in ("past", "present"))
    axes = {"frames": {0: "batch", 1: "new"}} | {name: {0: "batch", 2: "past"} for name in past}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(2, 3, FRAME), *empty_past(2, 4)),
            path,
            input_names=["frames", *past],
            output_names=[*outputs, *present],
            dynamic_axes=axes,
            dynamo=False,
        )


@torch.no_grad()
def main(folder: Path) -> None:
    torch.manual_seed(0)
    model, outputs = FrameDecoder().eval(), ["next_frame", "stop"]
    export(model, folder / "model.onnx", outputs)
    kv = KVSpecOptions(batch=4, past_len_opt=32, past_len_max=127)
    runtime = Runtime.load(build(folder / "model.onnx", folder / "bundle", kv=kv, outputs=outputs))

    prompts = [torch.randn(length, FRAME) for length in (5, 18, 1)]
    handles, new = [runtime.cache.add_sequence() for _ in prompts], prompts
    made = []
    for _ in range(20):
        result = runtime.step(handles, new, outputs=outputs)
        new = result["next_frame"][:, None]  # For each sequence, one frame: [1, FRAME].
        made.append(torch.cat([result["next_frame"], result["stop"]], 1).cpu())

    for prompt, ours in zip(prompts, torch.stack(made, 1), strict=True):
        frames = torch.cat([prompt, ours[:-1, :FRAME]])[None]
        theirs = torch.cat(model(frames, *empty_past(1))[:2], 2)[0, len(prompt) - 1 :]
        error = float((ours - theirs).abs().max())
        print(f"{len(ours)} frames after {len(prompt)}: off from PyTorch by at most {error:.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        target.mkdir(parents=True, exist_ok=True)
        main(target)
