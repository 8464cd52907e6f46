"""The server's settings. This module imports nothing heavy, so that the command line can."""

from dataclasses import dataclass, field
from ipaddress import ip_address

from clikart_plugins.errors import ClikartError


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    """Serves other machines, and other host names, with no key."""
    model_name: str | None = None
    """What clients call the model. By default its Hugging Face id, or the bundle folder."""
    max_body_bytes: int = 2 << 20
    max_queue: int = 256
    """Sequences that may wait beyond a full batch."""
    max_step_tokens: int | None = None
    speculate: int = 0
    drain_seconds: int = 60
    client_seconds: float = 30
    """How long a client may take to send its headers or its body, or to read on."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ClikartError("The API key is empty. Set a real one, or none at all.")
        if not (is_loopback(self.host) or self.api_key or self.allow_unauthenticated):
            raise ClikartError(
                f"Binding to {self.host!r} would let other machines use the model. Set an API key "
                "(--api-key or CLIKART_API_KEY), or pass --allow-unauthenticated."
            )


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
