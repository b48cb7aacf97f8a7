"""What the source graph does in one step of given sizes, worked out without its weights.

Every value gets a type and a shape. Those that do not depend on the tokens, such as masks, positions and the targets of
reshapes, also get their content when it is asked for.
"""

import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError, first_line
from kvplug.graph.toolkit import SHAPE_INPUTS, Refusal, attribute, constant_of, kind, operand, present, producer_of
from kvplug_export.rewriting.analysis.contrib_shapes import CONTRIB_SHAPES
from kvplug_export.rewriting.analysis.declarations import dims, dtype_of
from kvplug_export.rewriting.analysis.interface import Interface
from kvplug_export.rewriting.analysis.standard_ops import Op

LARGEST_ARRAY = 2**27


class StepFailure(Refusal):
    """The source itself cannot take a step of these sizes."""


class Origin(IntEnum):
    """The most that a value depends on."""

    CONSTANT = 0
    STEP = 1  # the step's sizes and positions
    TOKENS = 2  # the token ids or the past


class Spec(NamedTuple):
    dtype: ir.DataType
    shape: tuple[int, ...]
    origin: Origin

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Trace:
    """A step of `tokens` tokens of one sequence, after `past` others, or what `Interface.by_batch` makes of it."""

    def __init__(self, interface: Interface, op_of: Callable[[ir.Node], Op], tokens: int, past: int) -> None:
        self.tokens = tokens
        self.past = past
        self.total = past + tokens
        self.positions = np.arange(past, self.total)
        batch = tokens if interface.by_batch else 1
        self._cached = self.total - 1 if interface.by_batch else past  # the positions in each cache
        self._caches = interface.caches
        self._op_of = op_of
        self._arrays = interface.feed(np.zeros(tokens), past)
        self._specs = {
            value: Spec(dtype_of(value), array.shape, Origin.TOKENS if value is interface.ids else Origin.STEP)
            for value, array in self._arrays.items()
        }
        for cache in interface.caches.values():
            shape = [dim or 1 for dim in dims(cache.past)]
            shape[0] *= batch
            shape[cache.axis] = self._cached
            self._specs[cache.past] = Spec(dtype_of(cache.past), tuple(shape), Origin.TOKENS)
        for state in interface.states:
            self._specs[state.past] = Spec(dtype_of(state.past), (batch, *state.shape), Origin.TOKENS)

    def spec(self, wanted: ir.Value) -> Spec:
        """Return a value's type, shape and origin in this step."""
        # This is a loop because a model is deeper than Python's stack.
        pending = [wanted]
        while wanted not in self._specs:
            value = pending[-1]
            if value in self._specs:
                pending.pop()
            elif (tensor := constant_of(value)) is not None:
                self._specs[value] = Spec(tensor.dtype, tuple(tensor.shape.numpy()), Origin.CONSTANT)
            elif (node := value.producer()) is None:
                raise KvplugError(f"it is damaged: nothing makes its value '{value.name}'.")
            elif missing := [item for item in present(node.inputs) if item not in self._specs]:
                pending += missing
            else:
                self._specs.update(zip(node.outputs, self._infer(node), strict=False))
                if value not in self._specs:
                    raise Refusal(node, f"has its output '{value.name}' in use, which kvplug does not reproduce.")
        return self._specs[wanted]

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return self.spec(value).shape

    def array(self, value: ir.Value) -> Array:
        """Return the content of a value that does not depend on the tokens."""
        if value not in self._arrays:
            assert self.spec(value).origin < Origin.TOKENS
            if (tensor := constant_of(value)) is not None:
                return tensor.numpy()
            node = producer_of(value)
            if self.spec(value).size > LARGEST_ARRAY:
                raise StepFailure(node, f"is too large to follow in a context of {self.total}. Lower --max-context.")
            self._arrays.update(zip(node.outputs, self.run(node), strict=False))
        return self._arrays[value]

    def run(self, node: ir.Node, given: Mapping[ir.Value, Array] | None = None) -> list[Array]:
        """Compute the node's outputs. `given` has stand-ins for its inputs that depend on the tokens."""
        if kind(node) == "Shape":
            shape = given[operand(node, 0)].shape if given else self.shape(operand(node, 0))
            return [np.array(shape[attribute(node, "start", 0) : attribute(node, "end")], np.int64)]
        if kind(node) == "Size":
            return [np.array(self.spec(operand(node, 0)).size, np.int64)]
        arrays = {
            f"in{index}": given[value] if given and value in given else self.array(value)
            for index, value in enumerate(node.inputs)
            if value is not None
        }
        try:
            return self._op_of(node).run(arrays)
        except Exception as error:  # NumPy's, from any op
            raise self._failure(node, error) from error

    def _infer(self, node: ir.Node) -> list[Spec]:
        inputs = {f"in{index}": self._specs[value] for index, value in enumerate(node.inputs) if value is not None}
        origin = max((spec.origin for spec in inputs.values()), default=Origin.CONSTANT)
        if kind(node) in ("Shape", "Size"):
            return [Spec(ir.DataType.INT64, self.run(node)[0].shape, min(origin, Origin.STEP))]
        if kind(node) == "Concat" and (cache := self._caches.get(node.outputs[0])):
            # Some graphs leave the past's head size dynamic, so the shape comes from the new rows.
            shape = list(inputs["in1"].shape)
            shape[cache.axis] += self._cached
            return [Spec(inputs["in1"].dtype, tuple(shape), origin)]
        if kind(node) not in CONTRIB_SHAPES and (node.domain or not onnx.defs.has(node.op_type)):
            raise Refusal(node, "is an op that kvplug does not know, so it cannot tell that it keeps tokens apart.")

        sizes = {}
        for index in SHAPE_INPUTS.get(kind(node), ()):
            if (name := f"in{index}") in inputs:
                if inputs[name].origin == Origin.TOKENS:
                    raise Refusal(node, "has a shape that depends on the tokens' values.")
                sizes[name] = self.array(operand(node, index))
        try:
            if kind(node) in CONTRIB_SHAPES:
                dtype, shapes = CONTRIB_SHAPES[kind(node)](node, self.spec, self._cached)
                return [Spec(dtype, shape, origin) for shape in shapes]
            found = self._op_of(node).infer({name: (spec.dtype, spec.shape) for name, spec in inputs.items()}, sizes)
        except KvplugError:
            raise
        except Exception as error:  # onnx's have no common base
            raise self._failure(node, error) from error
        if None not in found:
            return [Spec(*item, origin) for item in found if item]
        if origin == Origin.TOKENS:
            raise Refusal(node, "has a shape that depends on the tokens' values.")
        return [Spec(ir.DataType.from_numpy(array.dtype), array.shape, origin) for array in self.run(node)]

    def _failure(self, node: ir.Node, error: Exception) -> Refusal:
        return StepFailure(
            node, f"does not work for {self.tokens} tokens after {self.past} others: {first_line(error)}"
        )
