"""Turns logits into tokens and log probabilities. Only `Sampled.wait` waits for the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from clikart_plugins.cuda.uploads import upload
from clikart_plugins.sampling.base import SETTINGS, Biases, Masks, is_penalized, mix
from clikart_plugins.sampling.reference import ReferenceSampling
from clikart_trt.generation.logprobs import Logprobs

if TYPE_CHECKING:
    from clikart_plugins.cuda.launcher import Launcher
    from clikart_plugins.sampling.kernel import KernelSampling
    from clikart_trt.generation.request import Request


def launcher_for(device: torch.device) -> Launcher | None:
    if device.type != "cuda":
        return None
    from clikart_plugins.cuda.launcher import cuda_launcher

    return cuda_launcher(torch.cuda.current_device() if device.index is None else device.index)


class _Download:
    """Copies of tensors, on their way to the host."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[np.ndarray]:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return [tensor.numpy() for tensor in self._tensors]


class Scores(_Download):
    """The log probabilities of `[N]` tokens under `[N, vocab]` logits, with alternatives."""

    def __init__(self, logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> None:
        everything, own = logits.log_softmax(-1), tokens.long().clamp(min=0)[:, None]
        ids = torch.cat([own, everything.topk(min(alternatives, logits.shape[1])).indices], 1)
        super().__init__(ids.int(), everything.gather(1, ids))

    def of(self, rows: list[int] | slice, alternatives: int) -> Logprobs:
        return Logprobs(*(array[rows, : 1 + alternatives] for array in self.wait()))


class Sampled:
    """One step's tokens."""

    __slots__ = ("_tokens", "scores")

    def __init__(self, tokens: np.ndarray | _Download, scores: Scores | None) -> None:
        self._tokens, self.scores = tokens, scores

    def wait(self) -> np.ndarray:
        return self._tokens.wait()[0] if isinstance(self._tokens, _Download) else self._tokens


class Sampler:
    """Samples for a scheduler's entries, up to `rows` tokens at a time: on a GPU, by kernels."""

    def __init__(
        self, entries: int, longest: int, rows: int, vocab: int, device: torch.device
    ) -> None:
        self._device = device
        self.kernels: KernelSampling | None = None
        if vocab and (launcher := launcher_for(device)):
            from clikart_plugins.sampling import kernel

            self.kernels = kernel.KernelSampling(entries, longest, rows, vocab, device, launcher)
        self._op = op = self.kernels or ReferenceSampling(entries, longest)
        self.write, self.read = op.write, op.read
        self._logprobs: dict[int, int] = {}
        """How many alternatives each entry wants that wants log probabilities."""
        self._penalized: set[int] = set()
        """Those of them with penalties."""

    def configure(self, entry: int, request: Request, sample: int) -> None:
        params, length = request.params, len(request.prompt)
        cuts = (params.temperature, params.top_p, params.min_p)
        penalties = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty)
        key = mix(mix(np.array([request.seed], np.uint64)) + np.uint64(sample))[0]
        top_k = min(max(params.top_k or 0, 0), 2**31 - 1)
        settings = np.array([(*cuts, *penalties, top_k, length, key)], SETTINGS)
        self._op.configure(entry, settings)
        self._logprobs.pop(entry, None)
        self._penalized.discard(entry)
        if params.logprobs is not None:
            self._logprobs[entry] = params.logprobs
            if is_penalized(settings)[0]:
                self._penalized.add(entry)

    def spoils_logprobs(self, entries: np.ndarray) -> bool:
        """Whether a step that samples by itself would penalize logits that are still to be read."""
        return bool(self._penalized) and not self._penalized.isdisjoint(entries.tolist())

    def score(self, logits: torch.Tensor, tokens: np.ndarray, alternatives: int) -> Scores:
        return Scores(logits, upload(tokens, self._device), alternatives)

    def sample(
        self,
        logits: torch.Tensor,
        entries: np.ndarray,
        positions: np.ndarray,
        biases: Biases | None = None,
        masks: Masks | None = None,
    ) -> Sampled:
        """Picks the token at each of these positions from `[N, vocab]` logits, and keeps it."""
        tokens = self._op.sample(logits, entries, positions, biases, masks)
        return self._sampled(tokens, logits, entries)

    def collect(self, logits: torch.Tensor, entries: np.ndarray) -> Sampled:
        """In place of `sample`, after a step that has run the kernels itself."""
        assert self.kernels is not None
        return self._sampled(self.kernels.results[: len(entries)], logits, entries)

    def _sampled(
        self, tokens: np.ndarray | torch.Tensor, logits: torch.Tensor, entries: np.ndarray
    ) -> Sampled:
        scores = None
        if self._logprobs and (wanting := self._logprobs.keys() & entries.tolist()):
            most = max(map(self._logprobs.__getitem__, wanting))
            scores = Scores(logits, torch.as_tensor(tokens), most)
        return Sampled(tokens if isinstance(tokens, np.ndarray) else _Download(tokens), scores)
