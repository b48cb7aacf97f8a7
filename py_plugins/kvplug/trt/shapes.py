"""The shapes that an engine takes."""

from collections.abc import Mapping
from typing import NamedTuple

Shape = tuple[int, ...]


class ShapeRange(NamedTuple):
    least: Shape
    usual: Shape
    most: Shape

    def holds(self, shape: Shape) -> bool:
        return len(shape) == len(self.most) and all(map(int.__le__, self.least + shape, shape + self.most))


Profile = Mapping[str, ShapeRange]
