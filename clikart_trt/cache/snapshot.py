"""One sequence outside the pool: in host memory, in a file, or as transformers' cache."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, log2
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.nn.functional import pad
from xxhash import xxh128

from clikart_plugins.errors import CacheError
from clikart_plugins.state import LayerSpec, RecurrentSpec, Spec

if TYPE_CHECKING:
    from transformers import DynamicCache

FORMAT = "clikart-trt sequence"
FORMAT_VERSION = 2
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
Scales = tuple[float, float]
Past: TypeAlias = "DynamicCache | Sequence[Sequence[torch.Tensor]]"
"""A transformers `Cache`, or a (keys, values) pair for each layer."""


def fp8_scale(amax: float) -> float:
    """A power of two, so that scaling rounds nothing, with room for twice the measured range."""
    return 2.0 ** ceil(log2(2 * amax / FP8_MAX)) if amax > 0 else 1.0


@dataclass(frozen=True)
class LayerSnapshot:
    start: int
    """The position of the first key. A window may have dropped the earlier ones."""
    stored: torch.Tensor
    """`[2, kv_heads, n, head_dim]`: the keys and the values, each divided by its scale."""
    scales: Scales = (1.0, 1.0)
    unpadded: tuple[int, int] | None = None
    latent: bool = False
    """Both as in `LayerSpec`."""

    @classmethod
    def of(
        cls, start: int, keys: torch.Tensor, values: torch.Tensor, spec: LayerSpec
    ) -> LayerSnapshot:
        """From `[kv_heads, n, size]` keys and values, at the model's own sizes or padded."""
        own_sizes = (keys.shape[-1], values.shape[-1]) == spec.unpadded
        if own_sizes and spec.latent and keys.shape[:-1] == values.shape[:-1]:
            row = torch.cat([keys, values], -1)
            keys, values = pad(row, (0, 2 * spec.head_dim - row.shape[-1])).chunk(2, -1)
        elif own_sizes and not spec.latent:
            keys, values = (pad(t, (0, spec.head_dim - t.shape[-1])) for t in (keys, values))
        if keys.shape != values.shape:
            raise CacheError(
                f"Keys of shape {tuple(keys.shape)} and values of shape {tuple(values.shape)} do "
                "not suit this model."
            )
        return cls(start, torch.stack([keys, values]), unpadded=spec.unpadded, latent=spec.latent)

    def read(self, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values, `[kv_heads, n, size]` each, at the model's own sizes."""
        keys, values = self.stored_as(dtype, (1.0, 1.0))
        key_dim, value_dim = self.unpadded or (None, None)
        if self.latent and self.unpadded:
            keys, values = torch.cat([keys, values], -1).tensor_split([self.unpadded[0]], -1)
        return keys[..., :key_dim], values[..., :value_dim]

    def stored_as(self, dtype: torch.dtype, scales: Scales) -> torch.Tensor:
        if (dtype, scales) == (self.stored.dtype, self.scales):
            return self.stored
        factors = torch.tensor(self.scales) / torch.tensor(scales)
        scaled = self.stored.float() * factors.to(self.stored.device).view(2, 1, 1, 1)
        return scaled.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    def between(self, start: int, stop: int) -> LayerSnapshot:
        kept = self.stored[:, :, max(start - self.start, 0) : max(stop - self.start, 0)]
        return replace(self, start=start, stored=kept)


@dataclass(frozen=True)
class StateSnapshot:
    """A recurrent layer's state after the sequence's last token."""

    stored: torch.Tensor


@dataclass(frozen=True)
class Snapshot:
    """A sequence's keys and values, whatever the layout and block size that held them."""

    length: int
    layers: tuple[LayerSnapshot | StateSnapshot, ...]
    token_ids: np.ndarray
    """Those of the leading tokens, as far as the cache was told them."""
    root: bytes
    """The digest of the sequence's salt, and of its encoder's input."""
    cross: tuple[LayerSnapshot, ...] = ()
    """The encoder's keys and values, for each cross-attention layer. `layers` has the others."""

    @property
    def attention_layers(self) -> dict[int, LayerSnapshot]:
        return {i: own for i, own in enumerate(self.layers) if isinstance(own, LayerSnapshot)}

    def truncated(self, length: int) -> Snapshot:
        """With recurrent state, `length` is all or none."""
        layers = tuple(
            layer.between(min(layer.start, length), length)
            if isinstance(layer, LayerSnapshot)
            else StateSnapshot(layer.stored if length else torch.zeros_like(layer.stored))
            for layer in self.layers
        )
        return replace(self, length=length, layers=layers, token_ids=self.token_ids[:length])

    def require_suits(self, specs: Sequence[Spec], max_seq_len: int) -> None:
        if len(self.layers) != len(specs):
            raise CacheError(
                f"The sequence has {len(self.layers)} layers, and this model has {len(specs)}."
            )
        if self.length > max_seq_len:
            raise CacheError(
                f"The sequence has {self.length} tokens, and the limit is {max_seq_len}."
            )
        for i, (layer, spec) in enumerate(zip(self.layers, specs, strict=True)):
            if isinstance(layer, StateSnapshot) or isinstance(spec, RecurrentSpec):
                if not isinstance(layer, StateSnapshot) or spec != RecurrentSpec(
                    layer.stored.shape
                ):
                    raise CacheError(
                        f"Layer {i} holds a tensor of shape {tuple(layer.stored.shape)}, and this "
                        f"model's is {spec}."
                    )
                continue
            shape = (2, spec.kv_heads, self.length - layer.start, spec.head_dim)
            if layer.stored.shape != shape or not layer.stored.is_floating_point():
                raise CacheError(
                    f"Layer {i} holds {layer.stored.dtype} keys of shape "
                    f"{tuple(layer.stored.shape[1:])}, and this model's are floats of {shape[1:]}."
                )
            if not 0 <= layer.start <= spec.first_needed(self.length):
                raise CacheError(
                    f"Layer {i} has keys from position {layer.start} on, and this model needs them "
                    f"from {spec.first_needed(self.length)}."
                )

    def save(self, path: Path, fingerprint: str) -> None:
        """Replaces `path` only once the new file is whole."""
        tensors = {f"layers.{i}": layer.stored.contiguous() for i, layer in enumerate(self.layers)}
        tensors["token_ids"] = torch.from_numpy(self.token_ids.astype(np.int32))
        scales = [getattr(layer, "scales", None) for layer in self.layers]
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "fingerprint": fingerprint,
            "length": str(self.length),
            "root": self.root.hex(),
            "scales": json.dumps(scales),
            "xxh128": self._checksum(),
        }
        if self.cross:
            tensors |= {f"cross.{i}": one.stored.contiguous() for i, one in enumerate(self.cross)}
            metadata["cross_scales"] = json.dumps([layer.scales for layer in self.cross])
        try:
            with TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
                staged = Path(folder, "sequence")
                save_file(tensors, staged, metadata)
                with staged.open("rb") as file:
                    os.fsync(file.fileno())
                staged.replace(path)
        except (OSError, SafetensorError) as error:
            raise CacheError(f"Cannot save the sequence to {path}: {error}") from error

    @classmethod
    def load(cls, path: Path, fingerprint: str, is_ours: Callable[[Snapshot], bool]) -> Snapshot:
        """`is_ours` judges a file of format 1 that has another fingerprint."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                _require_readable(path, metadata)
                theirs, migrates = metadata["fingerprint"], metadata["format_version"] == "1"
                length, layers = int(metadata["length"]), list[LayerSnapshot | StateSnapshot]()
                for i, pair in enumerate(json.loads(metadata["scales"])):
                    stored = file.get_tensor(f"layers.{i}")
                    if pair is None:
                        layers.append(StateSnapshot(stored))
                        continue
                    key_scale, value_scale = pair
                    scales = (float(key_scale), float(value_scale))
                    layers.append(LayerSnapshot(length - stored.shape[2], stored, scales))
                token_ids = file.get_tensor("token_ids").numpy().astype(np.int32)
                root = bytes.fromhex(metadata["root"])
                cross = tuple(
                    LayerSnapshot(0, file.get_tensor(f"cross.{i}"), (float(keys), float(values)))
                    for i, (keys, values) in enumerate(
                        json.loads(metadata.get("cross_scales", "[]"))
                    )
                )
                snapshot = cls(length, tuple(layers), token_ids, root, cross)
                if snapshot._checksum() != metadata["xxh128"]:
                    raise ValueError("its checksum is wrong")
                if token_ids.ndim != 1 or len(token_ids) > length:
                    raise ValueError("it has more token ids than tokens")
        except CacheError:
            raise
        except OSError as error:
            raise CacheError(f"Cannot read {path}: {error}") from error
        except (SafetensorError, LookupError, TypeError, ValueError, struct.error) as error:
            raise CacheError(f"{path} is damaged, or is not a saved sequence: {error}") from error
        if theirs != fingerprint and not (migrates and is_ours(snapshot)):
            raise CacheError(
                f"{path} was saved from another model: its fingerprint is {theirs!r}, and this "
                f"model's is {fingerprint!r}."
            )
        return snapshot

    def _checksum(self) -> str:
        digest = xxh128(self.root + self.token_ids.astype("<i4").tobytes())
        for layer in (*self.layers, *self.cross):
            if isinstance(layer, LayerSnapshot):
                digest.update(struct.pack("<qdd", layer.start, *layer.scales))
            else:
                digest.update(struct.pack("<q", self.length))
            digest.update(layer.stored.contiguous().view(torch.uint8).numpy().ravel().data)
        return digest.hexdigest()

    def to_past_key_values(
        self, specs: Sequence[LayerSpec], dtype: torch.dtype, device: torch.device
    ) -> DynamicCache:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        past = DynamicCache()
        for layer, spec in zip(self.attention_layers.values(), specs, strict=True):
            target = (
                DynamicLayer() if spec.window is None else DynamicSlidingWindowLayer(spec.window)
            )
            target.update(*(part[None].to(device) for part in layer.read(dtype)))
            if spec.window is not None:
                target.cumulative_length = self.length
            past.layers.append(target)
        return past

    @classmethod
    def from_past_key_values(
        cls, past: Past, specs: Sequence[LayerSpec], token_ids: np.ndarray | None, root: bytes
    ) -> Snapshot:
        if past is None:
            raise CacheError("past_key_values is None. Run the model with use_cache=True.")
        if hasattr(past, "layers"):
            parts = [(one.keys, one.values, int(one.get_seq_length())) for one in past.layers]
        else:
            parts = [(keys, values, keys.shape[-2]) for keys, values, *_ in past]
        if len(parts) != len(specs):
            raise CacheError(
                f"past_key_values has {len(parts)} layers, and this model has {len(specs)}."
            )
        length = parts[0][2]
        layers = []
        for i, ((keys, values, seen), spec) in enumerate(zip(parts, specs, strict=True)):
            if keys is None or keys.ndim != 4 or len(keys) != 1 or values.ndim != 4:
                raise CacheError(
                    f"Layer {i} of past_key_values must hold keys and values of one unpadded "
                    "sequence, both [1, kv_heads, tokens, head_dim]."
                )
            if seen != length:
                raise CacheError(f"Layer {i} has seen {seen} tokens, and layer 0 has {length}.")
            # A static cache is longer than its sequence, and a sliding one is shorter.
            keys, values = keys[0, :, :length].detach(), values[0, :, :length].detach()
            layer = LayerSnapshot.of(length - keys.shape[1], keys, values, spec)
            layers.append(layer.between(max(layer.start, spec.first_needed(length)), length))
        if token_ids is not None and len(token_ids) != length:
            raise CacheError(
                f"past_key_values has {length} tokens, but {len(token_ids)} token ids."
            )
        ids = np.empty(0, np.int32) if token_ids is None else token_ids
        return cls(length, tuple(layers), ids, root)


def _require_readable(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise CacheError(f"{path} is not a sequence saved by KVCache.save.")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise CacheError(
            f"{path} has format version {metadata['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade clikart-trt."
        )
