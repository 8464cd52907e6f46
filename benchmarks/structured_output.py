"""Throughput under a JSON schema, as a share of the same batch's with no constraint.

python -m benchmarks.structured_output BUNDLE
"""

import argparse
import time
from statistics import median

from clikart_trt import Engine, Runtime, SamplingParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["pilot", "cook", "doctor"]},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
# So long that every sample runs to max_tokens, as the free ones do.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}


def decode_rate(runtime: Runtime, batch: int, tokens: int, clock: str, **form: object) -> float:
    """Tokens per second, from the step in which the last prompt is done."""
    now = getattr(time, clock)
    with Engine(runtime) as engine:
        for seed in range(batch):
            params = SamplingParams(
                max_tokens=tokens, temperature=0.7, seed=seed, ignore_eos=True, **form
            )
            engine.submit(f"Crew {seed}, as JSON:", params)
        while engine.counters.generated_tokens < batch:
            engine.step()
        start, before = now(), engine.counters.generated_tokens
        list(engine.run())
        seconds = now() - start
    if engine.counters.generated_tokens != batch * tokens:
        raise RuntimeError("Some samples ended early, so the batch was not full.")
    return (batch * tokens - before) / seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    args = parser.parse_args(arguments)
    runtime, size = Runtime.load(args.bundle), (args.batch, args.tokens, args.clock)
    runtime.warm_up()
    rounds = [
        (decode_rate(runtime, *size), decode_rate(runtime, *size, json_schema=SCHEMA))
        for _ in range(args.rounds)
    ]
    free, bound = (median(rates) for rates in zip(*rounds, strict=True))
    added = args.batch * (1 / bound - 1 / free) * 1e3
    print("| Free, tokens/s | With the schema | Share | Added ms per step |\n|--:|--:|--:|--:|")
    print(f"| {free:.1f} | {bound:.1f} | {bound / free:.0%} | {added:.1f} |")


if __name__ == "__main__":
    main()
