"""One caller's way into a runtime's generation loop."""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import repeat, starmap
from typing import TYPE_CHECKING, Any

from clikart_plugins.errors import ClikartError
from clikart_trt.generation.caller import Caller
from clikart_trt.generation.embeddings import checked_tokens, require_generative
from clikart_trt.generation.encoder_prompts import split_prompt
from clikart_trt.generation.grammar import GrammarCompiler, answer_rule
from clikart_trt.generation.logprobs import Logprobs
from clikart_trt.generation.loop import longest_sequence
from clikart_trt.generation.params import RequestError, SamplingParams
from clikart_trt.generation.prompts import Encoded, Prompt, PromptEncoder, TooLongError, is_chat
from clikart_trt.generation.request import Completion, Delta, Request, Sample
from clikart_trt.runner import Runner
from clikart_trt.tokens import Tokens, has_embeddings, ids_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from clikart_trt.bundle import Bundle
    from clikart_trt.generation.shared_loop import SharedLoop

_IMPORTING = threading.Lock()  # transformers' lazy imports are not safe on two threads at once


class LanguageModel(Runner):
    """What generation asks of a `Runtime`."""

    loop: SharedLoop
    eos_token_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, Any]
    """What the model's generation config sets, by the names of `SamplingParams`."""
    bundle: Bundle | None
    _prompt_encoder: tuple[object, PromptEncoder | None] = (None, None)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Loaded on first use, since importing transformers takes seconds."""
        with _IMPORTING:
            return self.bundle.tokenizer() if self.bundle else None

    def prompt_encoder(self) -> PromptEncoder:
        """Made once for each tokenizer, and shared by the engines."""
        made_for, encoder = self._prompt_encoder
        if encoder is None or made_for is not self.tokenizer:
            encoder = PromptEncoder(self.tokenizer, self.id_count)
            self._prompt_encoder = self.tokenizer, encoder
        return encoder


class Engine:
    """Adds requests to the runtime's batch, and gets their deltas. One thread steps each engine.

    `speculate` is how many tokens its requests draft per step. With `overlap`, the default on a
    GPU, a step is launched before the last one's tokens are read. Drafts need those tokens, so
    speculation turns it off. `max_step_tokens` lowers the token budget of a step, which bounds how
    long a prompt can stall the sequences that are decoding. While this engine has requests, a step
    that it shares with others keeps to both settings.
    """

    def __init__(
        self,
        runtime: LanguageModel,
        *,
        speculate: int = 0,
        overlap: bool | None = None,
        max_step_tokens: int | None = None,
    ) -> None:
        if speculate < 0 or (max_step_tokens is not None and max_step_tokens < 1):
            raise ClikartError("speculate must be at least 0, and max_step_tokens at least 1.")
        require_generative(runtime)
        self.runtime, self._speculate = runtime, speculate
        most = runtime.limits.max_tokens
        budget = min(max_step_tokens or most, most)
        self.max_length = longest_sequence(runtime.cache, budget)
        self.max_batch = min(runtime.cache.max_sequences, budget)
        self._prompts = runtime.prompt_encoder()
        self.vocabulary = self._prompts.vocabulary
        ends = (*runtime.eos_token_ids, getattr(runtime.tokenizer, "eos_token_id", None))
        self._end_tokens = [t for t in ends if t is not None and 0 <= t < runtime.vocab]
        runtime.cache.turn_ends = self._end_tokens
        overlap = runtime.device.type == "cuda" if overlap is None else overlap
        self._caller = caller = Caller(weakref.ref(self), overlap and not speculate, budget)
        self.counters, self.status = caller.counters, runtime.loop.status

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._caller.requests:
            self.runtime.loop.cancel(self.runtime, self._caller, *self._caller.requests.copy())

    @property
    def busy(self) -> bool:
        return bool(self._caller.requests or self._caller.deltas)

    @property
    def peak_bytes(self) -> int:
        """The most cache memory in use in a step that it ran."""
        return self._caller.peak_bytes

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        stream: bool = False,
        salt: str | None = None,
        encoder: Mapping[str, Any] | None = None,
    ) -> Request:
        """Tokenizes and checks, changing nothing, on any thread.

        Requests share cached prefixes only if they have the same `salt`. `encoder` holds an
        encoder-decoder's encoder inputs, by name.
        """
        params, runtime = params or SamplingParams(), self.runtime
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Settings must be a SamplingParams, not a {type(params).__name__}.")
        defaults = dict(runtime.sampling_defaults)
        if self.vocabulary is None:
            defaults.pop("stop", None)
        params = params.with_defaults(defaults)
        inputs = runtime.cache.encoder_inputs
        prompt, source = split_prompt(prompt, encoder, inputs, self._prompts, self.max_length)
        mixed = has_embeddings(prompt)
        tokens = checked_tokens(prompt, runtime) if mixed else None
        ids, grammar, syntax = self._encode(prompt if tokens is None else tokens, params)
        if mixed and params.prompt_logprobs is not None:
            raise RequestError("Embeddings have no log probabilities.", "prompt_logprobs")
        if params.stop and self.vocabulary is None:
            raise RequestError("Stop strings need a tokenizer. Use stop_token_ids.", "stop")
        for name in ("stop_token_ids", "logit_bias"):
            if not all(0 <= token < runtime.vocab for token in getattr(params, name) or ()):
                raise RequestError(f"Token ids in {name} end at {runtime.vocab - 1}.", name)
        if params.prompt_logprobs is not None and ids.max() >= runtime.vocab:
            raise RequestError(f"The model scores ids up to {runtime.vocab - 1}.", "prompt")
        eos = () if params.ignore_eos and not grammar else self._end_tokens
        scores = Logprobs()
        # A format's text must stay as generated, with its first space.
        is_reply = is_chat(prompt) and not (params.continue_final_message or params.format_name)
        most = self.max_length if params.max_tokens is None else max(params.max_tokens, 1)
        return Request(
            prompt=ids,
            embedded=tokens if isinstance(tokens, Tokens) else None,
            params=params,
            seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
            limit=min(len(ids) + most, self.max_length + 1),
            stop_tokens=frozenset((*params.stop_token_ids, *eos)),
            context=ids[:0] if is_reply else ids[ids >= 0] if mixed else ids,
            stream=stream,
            speculate=self._speculate,
            cache_options={"salt": salt} | ({"encoder": source} if source else {}),
            completions=[
                Completion(index=i, prompt_token_ids=ids, prompt_logprobs=scores)
                for i in range(params.n)
            ],
            grammar=grammar,
            syntax=syntax,
        )

    def warm_up(self) -> None:
        """Prepares now what the first chat and the first grammar would, where they can work."""
        with suppress(RequestError):
            self._prompts.dialect(for_tools=True)
            self._prompts.dialect(for_tools=False)
        with suppress(RequestError):
            self._compiler()

    def _encode(self, prompt: Any, params: SamplingParams) -> Encoded:
        prompts, longest = self._prompts, self.max_length
        try:
            if is_chat(prompt):
                encoded = prompts.encode_chat(prompt, params, longest, self._compiler)
            else:
                for name in ("tools", "chat_template_kwargs", "continue_final_message"):
                    if getattr(params, name):
                        raise RequestError(f"{name} needs chat messages, sent to a decoder.", name)
                is_mixed = isinstance(prompt, Tokens)
                ids = ids_of(prompt) if is_mixed else prompts.encode(prompt, longest=longest)
                form, lark = params.format_name, f"start: {answer_rule(params)}"
                encoded = Encoded(ids, self._compiler().compile(lark, form) if form else None)
            if len(encoded.ids) > longest:
                raise TooLongError.of(len(encoded.ids), longest)
        except TooLongError as error:
            by_profile = longest == self.runtime.cache.max_seq_len
            fix = "build with a larger --past-len" if by_profile else "give the cache more memory"
            error.args = (f"{str(error).removesuffix('.')}, or {fix}.",)
            raise
        return encoded

    def _compiler(self) -> GrammarCompiler:
        return self._prompts.compiler(self.runtime.vocab, self._end_tokens)

    def add(self, request: Request) -> None:
        deltas = self._caller.deltas
        samples = [Sample(request, i, self.vocabulary, deltas) for i in range(request.params.n)]
        self.runtime.loop.add(self._caller, request, samples)

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> Request:
        """`request`, then `add`."""
        request = self.request(prompt, params, **options)
        self.add(request)
        return request

    def cancel(self, request: Request) -> None:
        """Frees the request's blocks now, or after another thread's step. It may have ended."""
        self.runtime.loop.cancel(self.runtime, self._caller, request)

    def wake(self) -> None:
        """From any thread, ends a `step` that is waiting while another caller runs the steps."""
        self._caller.wake()

    def run(self) -> Iterator[Delta]:
        """Steps until every request has ended. Raises the error of the first that fails."""
        while self.busy:
            for delta in self.step():
                if delta.finish_reason == "error" and delta.request.error:
                    raise delta.request.error
                yield delta

    def step(self) -> list[Delta]:
        """What its requests have gained. Runs a step, unless another caller's steps brought some.

        If a step fails, its requests end with an `error`, and the others go on.
        """
        caller = self._caller
        if caller.requests and not caller.deltas:
            self.runtime.loop.step(self.runtime, caller)
        caller.steps_away = 0
        if not (deltas := caller.deltas):
            return []
        return list(
            starmap(deltas.popleft, repeat((), len(deltas)))
        )  # Another thread may add more.
