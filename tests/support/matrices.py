"""Stored matrices in every form that the CPU's products take, and a way to run one of those ops on them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import helper

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.graph.passes.matmuls.matrices import Matrix, matrices_of
from kvplug.graph.toolkit import FLOAT, Weight
from kvplug.ops.checks import check_arrays
from kvplug.ops.cpu import CPU_DOMAIN, CPU_OPS
from kvplug.ops.fused.matrices import INT4, UINT4
from kvplug.ops.schema import TensorSpec
from kvplug.ort.matrices import SessionMatrices
from kvplug.ort.one_op import one_op_model
from kvplug.ort.session import quiet_options, register
from kvplug.testing.backends import run_model

UINT8 = np.dtype(np.uint8)
RANGES = {INT4: (-8, 7), UINT4: (0, 15), INT8: (-128, 127), UINT8: (0, 255)}
PLAIN = (FLOAT32, FLOAT16, BFLOAT16)
TYPES = (*RANGES, FLOAT8, *PLAIN)
ABSENT = np.empty(0, FLOAT32)


class Stored(NamedTuple):
    matrix: Matrix
    dense: np.ndarray  # in float64


def stored(
    dtype, inputs, outputs, *, block=32, scale=FLOAT16, zero_points=False, transposed=False, fill=None, seed=0
) -> Stored:
    """Return a random matrix, or one whose values are all `fill`. With a `block` of 0, each column has one scale."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        if dtype in RANGES:
            return rng.integers(*RANGES[dtype], shape, endpoint=True).astype(FLOAT32).astype(dtype)
        return rng.standard_normal(shape).astype(dtype)

    def initializer(array):
        array = np.ascontiguousarray(array.T if transposed else array)
        return ir.val("weight", const_value=ir.tensor(array))

    values = draw(inputs, outputs)
    if fill is not None:
        values[...] = fill
    if dtype in PLAIN:
        values = (values / inputs**0.5).astype(dtype)
        return _described(Weight(initializer(values), FLOAT, transposed=transposed), values.astype(float))

    shape = (-(-inputs // block), outputs) if block else (outputs,)
    unit = 1 / (RANGES.get(dtype, (0, 1))[1] * inputs**0.5)
    scales = (rng.uniform(0.5, 2, shape) * rng.choice([-unit, unit], shape)).astype(scale)
    offsets = draw(*shape) if zero_points and dtype in RANGES else None

    def spread(array):
        return np.repeat(array.astype(float), block, axis=0)[:inputs] if block else array.astype(float)

    dense = (values.astype(float) - (0 if offsets is None else spread(offsets))) * spread(scales)
    axis = int(bool(block) == transposed)
    parts = initializer(scales), None if offsets is None else initializer(offsets)
    return _described(Weight(initializer(values), FLOAT, *parts, axis, block, transposed), dense)


def _described(weight, dense):
    (matrix,) = matrices_of(weight, rank=2)
    return Stored(matrix, dense)


def numbered(weights):
    return {"matrices": list(range(len(weights)))}


def in_float64(op, weights, inputs, **attributes):
    call = check_arrays(CPU_OPS[op], inputs.values(), numbered(weights) | attributes)
    return CPU_OPS[op].reference(call, [weight.dense for weight in weights], *map(np.copy, inputs.values()))


def offered(weights, exact=False):
    return SessionMatrices(b"", dict.fromkeys((weight.matrix for weight in weights), True), exact)


@dataclass(frozen=True)
class Products:
    """Runs an op of `kvplug.ops.cpu`, and returns its outputs."""

    threads: int = 1
    packed: bool = True

    def __call__(self, op, weights, inputs, exact=False, **attributes):
        matrices = offered(weights, exact)
        if self.packed:
            matrices.pack(self.threads)
        specs = {name: TensorSpec(array.dtype, array.shape) for name, array in inputs.items()}
        model = one_op_model(CPU_OPS[op], specs, numbered(weights) | {"threads": self.threads})
        (node,) = model.graph.node
        node.domain = CPU_DOMAIN
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        model.opset_import.append(helper.make_opsetid(CPU_DOMAIN, 1))
        register(options := quiet_options(self.threads))
        with matrices.on_offer():
            return run_model(model, {name: array.copy() for name, array in inputs.items()}, options)
