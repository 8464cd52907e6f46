"""The shapes that are timed, and the goal that each counts towards."""

from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

GOALS = {
    "decode_bandwidth": 0.9,
    "decode_short": 2.0,
    "shared_prefix": 4.0,
    "fp8": 1.8,
    "prefill": 1.0,
    "mixed": 1.2,
    "wide_decode": 0.9,
}
LLAMA_8B, LLAMA_1B, SMOLLM, GEMMA = (32, 8, 128), (32, 8, 64), (9, 3, 64), (8, 4, 256)
GEMMA_4, DEEPSEEK_LITE, DEEPSEEK_V3 = (16, 2, 512), (16, 1, 576), (128, 1, 576)
K = 1024


@dataclass(frozen=True)
class Case:
    key: str | None
    """None for a part of a mixed step, timed so that peers may make two calls of it."""
    name: str
    shape: tuple[int, int, int]
    """Query heads, KV heads and head size."""
    past: tuple[int, ...]
    new: tuple[int, ...]
    shared: tuple[tuple[range, int], ...] = ()
    latent: bool = False

    @property
    def kv_bytes(self) -> int:
        """The 16-bit keys and values that the step must read, shared ones once."""
        repeats = sum((len(sequences) - 1) * keys for sequences, keys in self.shared)
        row = self.shape[1] * self.shape[2] * (2 if self.latent else 4)
        return (sum(self.past) + sum(self.new) - repeats) * row

    @property
    def parts(self) -> tuple["Case", ...]:
        if self.key != "mixed":
            return ()
        return tuple(
            replace(self, key=None, name=f"{self.name}: {name}", past=self.past[s], new=self.new[s])
            for name, s in (("chunk", slice(1)), ("decodes", slice(1, None)))
        )


def ragged_lengths(batch: int, mean: int) -> tuple[int, ...]:
    """Log-normal, like chat traffic: most are short, and a few several times the mean."""
    lengths = np.random.default_rng(batch).lognormal(0, 0.8, batch)
    return tuple(np.ceil(lengths * mean / lengths.mean()).astype(int).tolist())


def _case(key, shape, name, past, new, shared=()) -> Case:
    return Case(key, "{}/{}x{} ".format(*shape) + name, shape, past, new, shared)


def decode(key, shape, batch, context, ragged=False) -> Case:
    past = ragged_lengths(batch, context) if ragged else (context - 1,) * batch
    name = f"{batch} x {context}{' ragged' * ragged}"
    return _case(key, shape, name, past, (1,) * batch)


def wide_decode(shape, batch, context, latent=False) -> Case:
    case = decode("wide_decode", shape, batch, context)
    return replace(case, name=case.name + " latent" * latent, latent=latent)


def shared_prefix(shape, groups, members, common, own) -> Case:
    batch = groups * members
    shared = tuple((range(group, batch, groups), common) for group in range(groups))
    name = f"{batch} in {groups} groups, {common} + {own}"
    return _case("shared_prefix", shape, name, (common + own - 1,) * batch, (1,) * batch, shared)


def prefill(shape, tokens) -> Case:
    return _case("prefill", shape, f"{tokens} tokens", (0,), (tokens,))


def mixed(shape, chunk, decodes, context) -> Case:
    past, new = (chunk, *ragged_lengths(decodes, context)), (chunk,) + (1,) * decodes
    return _case("mixed", shape, f"{chunk} + {decodes} x {context} ragged", past, new)


def full_cases() -> list[Case]:
    """The goals take turns, so that a run cut short still has figures for each."""
    long = [
        (LLAMA_8B, 32, 8 * K),
        (LLAMA_8B, 1, 128 * K),
        (LLAMA_8B, 128, 2 * K, True),
        (LLAMA_1B, 64, 4 * K, True),
        (SMOLLM, 256, 2 * K),
        (GEMMA, 8, 16 * K),
        (LLAMA_8B, 256, 256),
    ]
    short = [
        (LLAMA_8B, 1, K),
        (SMOLLM, 8, 256, True),
        (LLAMA_8B, 8, K),
        (LLAMA_8B, 1, 128),
        (LLAMA_1B, 4, 512),
        (GEMMA, 2, K),
    ]
    prompts = [(LLAMA_8B, 4 * K), (LLAMA_8B, K), (LLAMA_8B, 16 * K)]
    prompts += [(LLAMA_1B, 4 * K), (SMOLLM, 2 * K), (GEMMA, 4 * K)]
    wide = (DEEPSEEK_LITE, GEMMA_4, DEEPSEEK_V3)
    by_goal = [
        [decode("decode_bandwidth", *case) for case in long],
        [decode("decode_short", *case) for case in short],
        [shared_prefix(shape, 4, 16, 8 * K, 256) for shape in (LLAMA_8B, LLAMA_1B, GEMMA)],
        [decode("fp8", *case) for case in long[:4]],
        [prefill(*case) for case in prompts],
        [mixed(shape, 512, 63, 2 * K) for shape in (LLAMA_8B, LLAMA_1B, SMOLLM)],
        [wide_decode(shape, 32, 8 * K, latent=shape != GEMMA_4) for shape in wide],
    ]
    return [case for turn in zip_longest(*by_goal) for case in turn if case]


def toy_cases() -> list[Case]:
    shape = (4, 2, 64)
    return [
        decode("decode_bandwidth", shape, 3, 300, True),
        decode("decode_short", shape, 2, 40),
        shared_prefix(shape, 2, 4, 384, 20),
        decode("fp8", shape, 2, 200),
        prefill(shape, 50),
        wide_decode((5, 1, 576), 2, 100, latent=True),
        mixed(shape, 20, 3, 100),
    ]
