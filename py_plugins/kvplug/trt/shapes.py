"""The shapes that an engine takes."""

from collections.abc import Mapping
from typing import NamedTuple

from kvplug.model.spec import Shape


class ShapeRange(NamedTuple):
    """One input's entry in an optimisation profile."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape) -> bool:
        if len(shape) != len(self.max):
            return False
        return all(low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True))


Profile = Mapping[str, ShapeRange]
