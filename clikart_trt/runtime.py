"""A loaded model: its cache, its backend, and one step through both."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host
from clikart_trt.backends.base import Backend
from clikart_trt.backends.choice import choose_backend
from clikart_trt.bundle import Bundle
from clikart_trt.cache import Cache
from clikart_trt.check.first_load import check_once
from clikart_trt.generation import Completion, Delta, Engine, SamplingParams
from clikart_trt.generation.engine import LanguageModel
from clikart_trt.generation.prompts import Prompt, as_prompts, checked_token_ids
from clikart_trt.generation.shared_loop import SharedLoop
from clikart_trt.loading import open_bundle
from clikart_trt.signals import DeferredSignals

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from clikart_plugins.ops.executors import MakeExecutor
    from clikart_trt.specs import Limits

log = logging.getLogger(__name__)


class Runtime(LanguageModel):
    """Runs one model. `Runtime.load` makes it from a bundle; any `Backend` can stand behind it."""

    def __init__(
        self,
        cache: Cache,
        backend: Backend,
        *,
        limits: Limits,
        vocab: int,
        backend_name: str,
        eos_token_ids: Sequence[int] = (),
        sampling_defaults: Mapping[str, Any] | None = None,
        bundle: Bundle | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        super().__init__(cache, backend, limits=limits, vocab=vocab)
        self.backend_name = backend_name
        self.eos_token_ids = tuple(eos_token_ids)
        self.sampling_defaults = dict(sampling_defaults or {})
        self.bundle = bundle
        self.loop = SharedLoop(self)
        if tokenizer is not None:
            self.tokenizer = tokenizer

    def __repr__(self) -> str:
        return f"<Runtime of {self.bundle or 'a custom model'} on {self.backend_name}>"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: str = "auto",
        kv_dtype: str | torch.dtype | None = None,
        cuda_graphs: bool = True,
        attention: MakeExecutor | None = None,
        check: bool = True,
        **cache_options: Any,
    ) -> Runtime:
        """Loads a bundle. `backend_name` says which backend "auto" took.

        `kv_dtype` is the cache's type, such as "fp8". `cache_options` go to `KVCache`: its size as
        `memory_bytes`, `memory_fraction` or `num_blocks`, and `prefix_reuse`. `attention` replaces
        the backend's attention class. With `check`, a bundle's first load on a device must give
        its source's answers.
        """
        bundle = path if isinstance(path, Bundle) else Bundle.open(path)
        name, manifest = choose_backend(bundle, backend), bundle.manifest
        parts = open_bundle(bundle, name, kv_dtype, cuda_graphs, attention, cache_options)
        log.info("Loaded %s on the %s backend", bundle.path, name)
        runtime = cls(
            *parts,
            limits=manifest.limits,
            vocab=manifest.signature.vocab,
            backend_name=name,
            eos_token_ids=manifest.eos_token_ids,
            sampling_defaults=manifest.sampling_defaults,
            bundle=bundle,
        )
        if check:
            replays = cuda_graphs and name != host.CPU
            check_once(runtime, bundle, name, replays=replays, remember=attention is None)
        return runtime

    def step(
        self,
        handles: Sequence[int],
        tokens: Sequence[Sequence[int]],
        logits: Literal["last", "all"] = "last",
    ) -> torch.Tensor:
        """Feeds each sequence its new tokens. A step that raises leaves the cache as it was.

        Returns fresh float32 logits: `[B, vocab]` for each sequence's last token, or `[T, vocab]`
        for all tokens.
        """
        if logits not in ("last", "all"):
            raise ClikartError(f'logits must be "last" or "all", not {logits!r}.')
        ids, counts = self._pack(handles, tokens)
        rows = np.arange(len(ids)) if logits == "all" else np.cumsum(counts) - 1
        result = torch.empty((len(rows), self.vocab), dtype=torch.float32, device=self.device)
        with DeferredSignals() as signals, self.exclusive(), self.prepare(handles, counts) as step:
            result.copy_(step.run(torch.from_numpy(ids), rows.astype(np.int32)))
            step.token_ids = ids
            signals.deliver()  # here Ctrl-C rolls the step back
        return result

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        speculate: int = 0,
        encoders: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> list[Completion]:
        """Completes the prompts in the runtime's batch. Returns each one's `n` completions.

        A prompt is text, token ids or a list of chat messages. `params` is one for all or one each.
        `speculate` is how many tokens to draft from each sequence's own text per step.
        An encoder-decoder also needs `encoders`: each prompt's encoder inputs, by name.
        """
        listed = as_prompts(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        encoders = encoders or [None] * len(listed)
        for name, given in (("SamplingParams", each), ("encoders", encoders)):
            if len(given) != len(listed):
                raise ClikartError(f"Got {len(listed)} prompts, but {len(given)} {name}.")
        with Engine(self, speculate=speculate) as engine:
            requests = [
                engine.request(prompt, settings, encoder=encoder)
                for prompt, settings, encoder in zip(listed, each, encoders, strict=True)
            ]
            for request in requests:
                engine.add(request)
            for _ in engine.run():
                pass
        return [completion for request in requests for completion in request.completions]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, speculate: int = 0
    ) -> Iterator[Delta]:
        """Yields one prompt's completion piece by piece. Closing the iterator frees its blocks."""
        with Engine(self, speculate=speculate) as engine:
            engine.submit(prompt, params, stream=True)
            yield from engine.run()

    def _pack(
        self, handles: Sequence[int], tokens: Sequence[Sequence[int]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step's ids `[T]` int32 and counts `[B]`. The cache checks handles and lengths."""
        if not (isinstance(handles, Sized) and isinstance(tokens, Sized)):
            raise ClikartError("A step takes lists, as in step([handle], [[1, 2, 3]]).")
        if len(handles) != len(tokens) or not len(handles):
            raise ClikartError(
                "A step needs one list of tokens for each of at least one sequence, but got "
                f"{len(handles)} handles and {len(tokens)} lists."
            )
        chunks = [checked_token_ids(chunk, self.vocab) for chunk in tokens]
        counts = np.array([len(chunk) for chunk in chunks])
        if counts.sum() > self.limits.max_tokens:
            raise ClikartError(
                f"This step has {counts.sum()} tokens, and the engine's profile ends at "
                f"{self.limits.max_tokens}. Feed them in chunks, as `generate` does, or build "
                "with a larger --max-tokens."
            )
        return np.concatenate(chunks), counts
