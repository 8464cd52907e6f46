"""Writes a reply of any size a little at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]
FEW = 16


class Piece(NamedTuple):
    """Part of a response's body."""

    text: str
    is_last: bool = False


def listed(items: Iterable[Any], count: int) -> Iterable[Any]:
    """A JSON array. Unless it is short, its items are made as they are written."""
    return list(items) if count <= FEW else iter(items)


def fragments(value: Any) -> Iterator[str]:
    """The JSON text of a value that may hold iterators."""
    try:
        yield json.dumps(value, separators=(",", ":"))
        return
    except TypeError:
        if not isinstance(value, dict | list | Iterator):
            raise
    is_object = isinstance(value, dict)
    yield "{" if is_object else "["
    for index, item in enumerate(value):
        yield ("," if index else "") + (f"{json.dumps(item)}:" if is_object else "")
        yield from fragments(value[item] if isinstance(value, dict) else item)
    yield "}" if is_object else "]"


def event_fragments(event: Json) -> Iterator[str]:
    """A server-sent event. Those of `/v1/responses` are named by their type."""
    yield f"event: {event['type']}\ndata: " if "type" in event else "data: "
    yield from fragments(event)
    yield "\n\n"
