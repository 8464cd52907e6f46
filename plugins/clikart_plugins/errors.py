"""Errors that all three packages raise."""

from numbers import Integral


class ClikartError(Exception):
    """Base of all our errors. The message names the cause and, where there is one, the fix."""


class CacheError(ClikartError, ValueError):
    """A call that the cache refuses. It has changed nothing."""


class CacheFullError(ClikartError, MemoryError):
    """The memory budget, or the room for sequences, is spent. Free something and call again."""

    def __init__(self, message: str, needed_bytes: int = 0, free_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.free_bytes = free_bytes


def require_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise CacheError(f"{name} must be a whole number of at least {least}, not {value!r}.")
