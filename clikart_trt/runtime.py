"""A loaded model: its cache, its backend, and one step through both."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import torch

from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host
from clikart_trt.backends.base import Backend
from clikart_trt.backends.choice import choose_backend
from clikart_trt.bundle import Bundle
from clikart_trt.bundle.signature import Signature
from clikart_trt.cache import Cache
from clikart_trt.check.first_load import check_once
from clikart_trt.check.saved import gives_the_same_keys
from clikart_trt.generation import Completion, Delta, Engine, SamplingParams
from clikart_trt.generation.embeddings import checked_table, checked_tokens
from clikart_trt.generation.engine import LanguageModel
from clikart_trt.generation.prompts import Prompt, as_prompts
from clikart_trt.generation.shared_loop import SharedLoop
from clikart_trt.loading import open_bundle
from clikart_trt.signals import DeferredSignals
from clikart_trt.tokens import AnyTokens, Tokens, ids_of, join

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from clikart_plugins.ops.executors import MakeExecutor
    from clikart_trt.specs import Limits

log = logging.getLogger(__name__)

Rows = Literal["last", "all"]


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
        signature = bundle.manifest.signature if bundle else Signature.plain(vocab)
        super().__init__(cache, backend, limits=limits, signature=signature)
        self.backend_name = backend_name
        self.eos_token_ids = tuple(eos_token_ids)
        self.sampling_defaults = dict(sampling_defaults or {})
        self.bundle = bundle
        self.loop = SharedLoop(self)
        me = weakref.proxy(self)  # A circle would keep the GPU's memory until a collection.
        cache.recomputes = partial(gives_the_same_keys, me, max_tokens=limits.max_tokens)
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
        embedding_table: np.ndarray | torch.Tensor | None = None,
        **cache_options: Any,
    ) -> Runtime:
        """Loads a bundle. `backend_name` says which backend "auto" took.

        `kv_dtype` is the cache's type, such as "fp8". `cache_options` go to `KVCache`: its size as
        `memory_bytes`, `memory_fraction` or `num_blocks`, and `prefix_reuse`. `attention` replaces
        the backend's attention class. With `check`, a bundle's first load on a device must give
        its source's answers. `embedding_table`, `[ids, hidden]`, lets a model that takes only
        embeddings take ids too, and so generate.
        """
        bundle = path if isinstance(path, Bundle) else Bundle.open(path)
        name, manifest = choose_backend(bundle, backend), bundle.manifest
        table = None
        if embedding_table is not None:  # Before the cache takes the memory that is free.
            table = checked_table(embedding_table, manifest.signature).to(host.device_for(name))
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
        runtime.embedding_table = table
        return runtime

    @property
    def outputs(self) -> list[str]:
        """The names that `step` takes as `outputs`. The first is what it returns without them."""
        return [tensor.name for tensor in self.signature.outputs]

    @overload
    def step(
        self, handles: Sequence[int], tokens: Sequence[Any], logits: Rows = "last"
    ) -> torch.Tensor: ...

    @overload
    def step(
        self,
        handles: Sequence[int],
        tokens: Sequence[Any],
        logits: Rows = "last",
        *,
        outputs: Sequence[str],
    ) -> dict[str, torch.Tensor]: ...

    def step(
        self,
        handles: Sequence[int],
        tokens: Sequence[Any],
        logits: Rows = "last",
        *,
        outputs: Sequence[str] | None = None,
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """Feeds each sequence its new tokens. A step that raises leaves the cache as it was.

        A sequence's tokens are ids, embeddings `[n, hidden]`, or a list that mixes the two.
        Returns fresh float32 logits: `[B, vocab]` for each sequence's last token, or `[T, vocab]`
        for all tokens. With `outputs`, it returns those of the same tokens, by name.
        """
        if logits not in ("last", "all"):
            raise ClikartError(f'logits must be "last" or "all", not {logits!r}.')
        wanted = {"": 0} if outputs is None else self._places(outputs)
        packed, counts = self._pack(handles, tokens)
        ids, embeddings = ids_of(packed), packed.dense() if isinstance(packed, Tokens) else None
        rows = np.arange(len(ids)) if logits == "all" else np.cumsum(counts) - 1
        shapes = [(len(rows), *tensor.shape) for tensor in self.signature.outputs]
        results = {
            name: torch.empty(shapes[place], dtype=torch.float32, device=self.device)
            for name, place in wanted.items()
        }
        with DeferredSignals() as signals, self.exclusive(), self.prepare(handles, counts) as step:
            found = step.run(torch.from_numpy(ids), rows.astype(np.int32), embeddings)
            for name, place in wanted.items():
                results[name].copy_(found[place])
            step.token_ids = packed
            signals.deliver()  # here Ctrl-C rolls the step back
        return results[""] if outputs is None else results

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
        `encoders` has an encoder-decoder's encoder inputs by name, for each prompt, which then
        begins the decoder. Without them, an encoder of text takes the prompt.
        """
        listed = as_prompts(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        encoders = [encoders] if isinstance(encoders, Mapping) else encoders or [None] * len(listed)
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
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        speculate: int = 0,
        encoder: Mapping[str, Any] | None = None,
    ) -> Iterator[Delta]:
        """Yields one prompt's completion piece by piece. Closing the iterator frees its blocks."""
        with Engine(self, speculate=speculate) as engine:
            engine.submit(prompt, params, stream=True, encoder=encoder)
            yield from engine.run()

    def _places(self, outputs: Sequence[str]) -> dict[str, int]:
        """Where each is among the backend's outputs. The logits also answer to "logits"."""
        places = {"logits": 0} if self.signature.logits else {}
        places |= {name: place for place, name in enumerate(self.outputs)}
        names: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        for name in names:
            if not isinstance(name, str) or name not in places:
                raise ClikartError(
                    f"This bundle has no output {name!r}. It has {', '.join(self.outputs)}; "
                    "`build` keeps others with --outputs."
                )
        return {name: places[name] for name in names}

    def _pack(self, handles: Sequence[int], tokens: Sequence[Any]) -> tuple[AnyTokens, np.ndarray]:
        """The step's T tokens and their counts `[B]`. The cache checks handles and lengths."""
        if not (isinstance(handles, Sized) and isinstance(tokens, Sized)):
            raise ClikartError("A step takes lists, as in step([handle], [[1, 2, 3]]).")
        if len(handles) != len(tokens) or not len(handles):
            raise ClikartError(
                "A step needs one list of tokens for each of at least one sequence, but got "
                f"{len(handles)} handles and {len(tokens)} lists."
            )
        chunks = [checked_tokens(chunk, self) for chunk in tokens]
        counts = np.array([len(chunk) for chunk in chunks])
        if counts.sum() > self.limits.max_tokens:
            raise ClikartError(
                f"This step has {counts.sum()} tokens, and the engine's profile ends at "
                f"{self.limits.max_tokens}. Feed them in chunks, as `generate` does, or build "
                "with a larger --max-tokens."
            )
        return join(chunks), counts
