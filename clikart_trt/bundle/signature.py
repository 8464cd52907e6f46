"""What each input and output of a decoder with past and present tensors means."""

from dataclasses import dataclass, field
from math import prod
from typing import Literal

from clikart_plugins.state import LayerSpec
from clikart_trt.specs import ShapeProfile

Role = Literal[
    "ids",  # [batch, new]
    "embeddings",  # [batch, new, hidden]. Beside ids, they stand where an id is negative.
    "positions",  # [batch, new], [new], or [axes, batch, new]
    "mask",  # [batch, total], 1 where a token is real
    "pair_mask",  # [batch, 1, new, total]: true where seen if bool, else added to the scores
    "past_length",  # scalar or [1]: the tokens already in the cache
    "constant",  # always filled with `Input.fill`
    "key",
    "value",
    "state",  # [batch, ...]: a recurrent layer's, zeros at first
    "cross_key",
    "cross_value",
    "encoder_mask",  # [batch, encoder]
    "encoder_states",  # [batch, encoder, hidden]
]
Dim = int | str
"""A size, or one of "batch", "new", "past", "total" (past + new) and "encoder"."""


@dataclass(frozen=True, kw_only=True)
class Input:
    name: str
    role: Role
    dtype: str
    """A NumPy name, such as "int64" or "bfloat16"."""
    dims: tuple[Dim, ...]
    """A key or value with a "total" axis is a static cache: the graph writes into it."""
    layer: int | None = None
    present: str | None = None
    """The output that holds this input's next state."""
    fill: int = 0

    @property
    def length_axis(self) -> int:
        """Where a key or value counts its tokens."""
        named = [i for i, dim in enumerate(self.dims) if dim in ("past", "total", "encoder")]
        return named[0] if named else len(self.dims) - 2

    @property
    def head_size(self) -> int:
        return [dim for dim in self.dims if isinstance(dim, int)][-1]


@dataclass(frozen=True, kw_only=True)
class EncoderSignature:
    """A bundle's encoder. It takes one sequence, and gives the decoder's encoder inputs."""

    name: str
    """Of its input, as are `dtype` and `shapes`."""
    dtype: str
    shapes: ShapeProfile
    vocab: int | None = None
    """Set if the input is token ids."""
    fixed_length: int | None = None
    """The positions of its output, if they never vary."""
    start: tuple[int, ...] = ()
    """The tokens with which the decoder begins, unless it is given others."""
    padding: int | None = None
    """The decoder's padding token, which checks leave out."""

    @property
    def length_axis(self) -> int | None:
        """The input's axis that may vary."""
        ranges = enumerate(zip(self.shapes.min, self.shapes.max, strict=True))
        return next((axis for axis, (low, high) in ranges if low < high), None)


@dataclass(frozen=True, kw_only=True)
class Output:
    name: str
    shape: tuple[int, ...]
    """Of one token's part: the output is `[batch, new, *shape]`."""
    inner: bool = False
    """The source computes it, but does not list it among its outputs."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    inputs: tuple[Input, ...]
    logits: str | None
    """The name of the output `[batch, new, vocab]`. None for a model with no vocabulary."""
    vocab: int
    further: tuple[Output, ...] = ()
    """The other outputs that are kept."""
    table_rows: int | None = field(default=None, compare=False)
    """Of the embedding table, where that is known. Format 1 does not have it."""
    capacity: int | None = None
    """The size of "total", where the file fixes the length of a static cache."""

    @classmethod
    def plain(cls, vocab: int) -> "Signature":
        """Of a model that was not built from a file: ids in and logits out."""
        return cls(inputs=(), logits="logits", vocab=vocab)

    def having(self, *roles: Role) -> list[Input]:
        return [tensor for tensor in self.inputs if tensor.role in roles]

    @property
    def tokens(self) -> Input:
        """The ids, or else the embeddings. Its first dimensions are the batch and new tokens."""
        return (self.having("ids") or self.having("embeddings"))[0]

    @property
    def embedding_size(self) -> int:
        """0 if the model takes no embeddings."""
        return next((int(tensor.dims[2]) for tensor in self.having("embeddings")), 0)

    @property
    def id_count(self) -> int:
        """How many token ids there are. 0 if the model takes none."""
        if self.embedding_size and not self.having("ids"):
            return 0
        return self.table_rows or self.vocab

    @property
    def source_inputs(self) -> list[Input]:
        """Without the embeddings that a build adds beside a checkpoint's ids."""
        return [t for t in self.inputs if t.role != "embeddings" or not self.id_count]

    @property
    def outputs(self) -> list[Output]:
        """All that a step gives for a token, the logits first."""
        logits = [Output(name=self.logits, shape=(self.vocab,))] if self.logits else []
        return [*logits, *self.further]

    @property
    def kv(self) -> list[Input]:
        return self.having("key", "value", "cross_key", "cross_value")

    @property
    def kv_pairs(self) -> list[tuple[Input, Input]]:
        """Each layer's self-attention key and value."""
        keys, values = (
            sorted(self.having(role), key=lambda tensor: tensor.layer or 0)
            for role in ("key", "value")
        )
        return list(zip(keys, values, strict=True))

    def layer_specs(self) -> list[LayerSpec]:
        """What the KV inputs hold."""
        specs = []
        for key, value in self.kv_pairs:
            sizes = key.head_size, value.head_size
            per_token = prod(d for i, d in enumerate(key.dims) if i and isinstance(d, int))
            specs.append(
                LayerSpec(
                    kv_heads=per_token // key.head_size,
                    head_dim=max(sizes),
                    unpadded=sizes if min(sizes) < max(sizes) else None,
                )
            )
        return specs

    @property
    def has_encoder(self) -> bool:
        return bool(self.having("cross_key", "encoder_states"))
