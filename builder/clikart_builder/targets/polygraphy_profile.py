"""Our optimization profiles as Polygraphy's."""

from __future__ import annotations

from math import prod
from typing import Any

from polygraphy.backend.trt import Profile as PolygraphyProfile

from clikart_trt.specs import Profile, Range


class DecoderProfile(PolygraphyProfile):
    """Only a parsed network says whether TensorRT computes shapes from a length's value."""

    lengths: dict[str, Range]

    @classmethod
    def of(cls, profile: Profile) -> DecoderProfile:
        made = cls()
        made.lengths = dict(profile.values)
        for name, shapes in profile.inputs.items():
            made.add(name, shapes.min, shapes.opt, shapes.max)
        return made

    def fill_defaults(self, network: Any, default_shape_value: int | None = None) -> Any:
        """`CreateConfig` calls this on its own copy."""
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.is_shape_tensor and tensor.name in self.lengths:
                count = prod(tensor.shape)
                self.add(tensor.name, *([value] * count for value in self.lengths[tensor.name]))
        return super().fill_defaults(network, default_shape_value)
