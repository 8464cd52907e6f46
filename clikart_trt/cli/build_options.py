"""The options that say what to build, which `build` and `inspect` share."""

from typing import Annotated, Any, Literal

import typer

from clikart_trt.specs import KVSpecOptions, Layout, Range, SpecError

Batch = Annotated[
    list[int] | None,
    typer.Option(
        metavar="N",
        help="Sequences in one step. Default: 8. Repeat it with --past-len for more profiles.",
    ),
]
PastLen = Annotated[
    list[str] | None,
    typer.Option(
        metavar="N|MIN:OPT:MAX",
        help="Tokens already in the cache. N means 0:N:N. Default: the model's limit, or 4095.",
    ),
]
MaxTokens = Annotated[
    int | None, typer.Option(metavar="N", help="New tokens in one step, over all its sequences.")
]
LayoutOption = Annotated[
    Layout | None,
    typer.Option(
        help="The cache's layout. Default: paged, or concat for an encoder-decoder that needs it."
    ),
]
Follow = Annotated[
    Literal["graph", "config"] | None,
    typer.Option(help="Which to believe where the graph and config.json disagree."),
]
LongRope = Annotated[
    bool, typer.Option("--long-rope", help="Use LongRoPE's long factors at every position.")
]
EncoderLen = Annotated[
    int | None, typer.Option(metavar="N", help="An encoder-decoder's longest encoder input.")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="A further output to keep, such as hidden_states. Repeatable."
    ),
]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="LORA", help="A PEFT folder or Hugging Face id, merged into the model."),
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run code and load pickles that come with the model."),
]


def output_names(given: list[str] | None) -> list[str]:
    return [name for text in given or () for name in text.split(",")]


def kv_options(batches: list[int] | None, past_lens: list[str] | None) -> dict[str, Any]:
    """`--batch` and `--past-len` as keyword arguments of `build`. A lone one pairs with all."""
    from clikart_builder.layouts.profiles import DEFAULT_BATCH

    if not past_lens and len(batches or ()) <= 1:
        return {"batch": batches[0]} if batches else {}
    batches, past_lens = batches or [DEFAULT_BATCH], past_lens or []
    if len(batches) == 1:
        batches = batches * len(past_lens)
    elif len(past_lens) == 1:
        past_lens = past_lens * len(batches)
    if len(batches) != len(past_lens):
        raise SpecError(
            f"Got {len(batches)} of --batch and {len(past_lens)} of --past-len. Give them in pairs."
        )
    kv = []
    for batch, text in zip(batches, past_lens, strict=True):
        low, opt, high = parse_range(
            "--past-len", text if ":" in text else f"0:{text}:{text}", text
        )
        kv.append(KVSpecOptions(batch=batch, past_len_min=low, past_len_opt=opt, past_len_max=high))
    return {"kv": kv}


def parse_range(flag: str, points: str, given: str) -> Range:
    try:
        low, opt, high = map(int, points.split(":"))
    except ValueError:
        raise SpecError(
            f"{flag} takes whole numbers as MIN:OPT:MAX, such as 0:512:4095, not {given!r}."
        ) from None
    return low, opt, high
