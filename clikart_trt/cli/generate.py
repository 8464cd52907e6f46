"""`clikart-trt generate`."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from clikart_plugins.errors import ClikartError
from clikart_trt.cli.load_options import (
    Backend,
    BundlePath,
    CacheGib,
    Check,
    KVDtype,
    Speculate,
    load,
)


def generate(
    bundle: BundlePath,
    prompt: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="Text. Repeat it for a batch.")
    ] = None,
    prompt_file: Annotated[
        list[Path] | None, typer.Option(help="A UTF-8 file that holds one prompt.")
    ] = None,
    token_ids: Annotated[
        list[str] | None, typer.Option(metavar="1,2,3", help="A prompt as token ids.")
    ] = None,
    chat: Annotated[
        bool,
        typer.Option("--chat", help="Send each text as a user's message, in the chat template."),
    ] = False,
    max_tokens: int = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the text before this.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print text and ids as JSON.")] = False,
    speculate: Speculate = 0,
    backend: Backend = "auto",
    kv_dtype: KVDtype = "auto",
    cache_gib: CacheGib = None,
    check: Check = True,
) -> None:
    """Complete prompts with a bundle. A single prompt streams."""
    given: list[Any] = [*(prompt or ()), *map(_read, prompt_file or ())]
    prompts: list[Any] = (
        [[{"role": "user", "content": text}] for text in given] if chat else given[:]
    )
    given += token_ids or ()
    prompts += map(_parse_ids, token_ids or ())
    if not prompts:
        raise ClikartError("There is no prompt. Give --prompt, --prompt-file or --token-ids.")

    from clikart_trt.generation import SamplingParams

    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or None,
    )
    runtime = load(bundle, backend, kv_dtype, cache_gib, check)
    print(f"Running on the {runtime.backend_name} backend.", file=sys.stderr)
    has_text = runtime.tokenizer is not None
    if len(prompts) == 1 and has_text and not as_json:
        for delta in runtime.stream(prompts[0], params, speculate=speculate):
            print(_printable(delta.reasoning), end="", file=sys.stderr, flush=True)
            print(_printable(delta.text), end="", flush=True)
        print()
        return

    results = list(zip(given, runtime.generate(prompts, params, speculate=speculate), strict=True))
    if as_json:
        fields = ("text", "reasoning", "token_ids", "finish_reason")
        print(json.dumps([{"prompt": p} | {f: getattr(c, f) for f in fields} for p, c in results]))
        return
    for asked, completion in results:
        if completion.reasoning:
            print(_printable(completion.reasoning), file=sys.stderr)
        answer = completion.text if has_text else ",".join(map(str, completion.token_ids))
        print(_printable(answer if len(results) == 1 else f"> {asked}\n{answer}\n"))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ClikartError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise ClikartError(f"--token-ids takes numbers such as 1,2,3, not {text!r}.") from None


def _printable(text: str) -> str:
    """A model's output must not steer the terminal with control codes."""
    if not sys.stdout.isatty():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
