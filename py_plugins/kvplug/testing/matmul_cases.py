"""Cases for the ops that read weights in their stored form, which only the GPU back ends run."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, Array, DType
from kvplug.ops.fused.matrices import INT4, QUANTISED_TYPES, UINT4, UINT8, form_attributes, matrix_tensors
from kvplug.testing.backends import Backend
from kvplug.testing.inputs import Inputs
from kvplug.testing.judge import assert_close, assert_same
from kvplug.testing.layer_cases import fused_reference

Arguments = tuple[Inputs, dict[str, Any]]


def random_matrix(
    index: int, dtype: DType, inputs: int, columns: int, block_size: int, scale: DType, zero_points: bool
) -> Arguments:
    """Return the parts and attributes of a matrix whose products have a size near 1. Every bit pattern can occur."""
    rng = np.random.default_rng(index)

    def stored(count: int) -> Array:
        if dtype not in QUANTISED_TYPES:
            return (rng.standard_normal(count, np.float32) / math.sqrt(inputs)).astype(dtype)
        values = rng.integers(-128, 128, -(-count // 2) if dtype in (INT4, UINT4) else count, np.int8)
        return np.where(values & 127 == 127, 0, values) if dtype == FLOAT8 else values  # but NaN

    block_size = block_size or inputs
    blocks = -(-inputs // block_size) * columns if dtype in QUANTISED_TYPES else 1
    spread = (8 if dtype in (INT4, UINT4) else 128) * math.sqrt(inputs)
    scales = (rng.uniform(0.5, 2, blocks) * rng.choice([-1, 1], blocks) / spread).astype(scale)
    parts = [stored(inputs * columns), scales, stored(blocks) if zero_points else np.zeros(1, INT8)]
    named = {tensor.name: part for tensor, part in zip(matrix_tensors(index), parts, strict=True)}
    return named, {"has_zero_points": int(zero_points), **form_attributes(index, dtype, block_size)}


def matmul_arguments(
    tokens: int,
    inputs: int = 160,
    widths: Sequence[int] = (72,),
    weights: Sequence[DType] = (INT4,),
    *,
    dtype: DType = FLOAT16,
    block_size: int = 32,
    scale: DType = FLOAT16,
    zero_points: bool = False,
    transposed: bool = False,
) -> Arguments:
    arrays = {"input": np.random.default_rng(5).standard_normal((tokens, inputs)).astype(dtype)}
    attributes = {"input_size": inputs, "output_size": sum(widths), "transposed": int(transposed)}
    for index, (width, weight) in enumerate(zip(widths, weights, strict=True)):
        parts, form = random_matrix(index, weight, inputs, width, block_size, scale, zero_points)
        arrays |= parts
        attributes |= form | ({f"output_size_{index}": width} if index else {})
    return arrays, attributes


def expert_arguments(
    tokens: int,
    inputs: int = 96,
    outputs: int = 72,
    weight: DType = INT4,
    *,
    experts: int = 6,
    top_k: int = 2,
    shares_rows: bool = True,
    dtype: DType = FLOAT16,
    block_size: int = 32,
    scale: DType = FLOAT16,
    zero_points: bool = False,
) -> Arguments:
    rng = np.random.default_rng(5)
    rows = rng.standard_normal((tokens, 1 if shares_rows else top_k, inputs)).astype(dtype)
    chosen = np.ascontiguousarray(rng.random((tokens, experts)).argsort()[:, :top_k], np.int64)
    parts, form = random_matrix(0, weight, inputs, experts * outputs, block_size, scale, zero_points)
    return {"input": rows, "chosen": chosen} | parts, {
        "num_experts": experts,
        "input_size": inputs,
        "output_size": outputs,
    } | form


def check_product(backend: Backend, op: str, inputs: Inputs, attributes: dict[str, Any]) -> None:
    (expected,) = fused_reference(op, inputs, **attributes)
    (found,) = backend(op, inputs, **attributes)
    assert_same([np.isnan(found)], [np.isnan(expected)])
    found, expected = (np.where(np.isnan(expected), np.zeros_like(side), side) for side in (found, expected))
    assert_close([found], [expected])


def matmul(backend: Backend, **shape: Any) -> None:
    check_product(backend, "WeightMatMul", *matmul_arguments(**shape))


def expert_matmul(backend: Backend, **shape: Any) -> None:
    check_product(backend, "ExpertMatMul", *expert_arguments(**shape))


def keep_every_bit(backend: Backend, weight: DType) -> None:
    """Multiply float32 rows by the identity, and the identity by weights. TF32, or a lost term, would round them."""
    inputs, attributes = matmul_arguments(64, 64, [64], [weight], dtype=FLOAT32)
    matrix = inputs["weights_0"].reshape(64, 64).astype(FLOAT32)
    assert_same(backend("WeightMatMul", inputs | {"input": np.eye(64, dtype=FLOAT32)}, **attributes), [matrix])
    identity = np.eye(64).astype(weight).ravel()
    assert_same(backend("WeightMatMul", inputs | {"weights_0": identity}, **attributes), [inputs["input"]])


def choose_no_expert(backend: Backend) -> None:
    inputs, attributes = expert_arguments(11)
    inputs["chosen"][:10, 1] = [-1, 6, 7, 2**31, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63), -6, 10**6]
    check_product(backend, "ExpertMatMul", inputs, attributes)


def choose_one_expert(backend: Backend) -> None:
    inputs, attributes = expert_arguments(11)
    inputs["chosen"][:] = 5
    check_product(backend, "ExpertMatMul", inputs, attributes)


def rows(backend: Backend, weight: DType, dtype: DType, size: int = 300, zero_points: bool = False) -> None:
    parts, form = random_matrix(0, weight, size, 9, 32, FLOAT16, zero_points)
    inputs = {"indices": np.array([8, 0, 3, -1, -9, 9, -10, 2**32], np.int64), "like": np.zeros(1, dtype)} | parts
    check_product(backend, "WeightRows", inputs, {"table_rows": 9, "size": size} | form)


def _cases() -> Iterator[tuple[str, Callable[[Backend], None]]]:
    odd: dict[str, Any] = {"inputs": 75, "block_size": 20, "zero_points": True}
    products: dict[str, dict[str, Any]] = {
        "decode, int4": {"tokens": 3},
        "decode, int4 in a short last block of 128": {"tokens": 8, "inputs": 1096, "block_size": 128},
        "decode, split": {"tokens": 2, "inputs": 2080},
        "a batch, split": {"tokens": 37, "inputs": 2048, "widths": [8]},
        "a prefill": {"tokens": 64 * 48 - 3, "inputs": 32, "widths": [1000]},
        "Q, K and V of two types, bfloat16": {
            **{"tokens": 5, "widths": [136, 24, 64], "weights": [INT4, INT8, INT4]},
            **{"dtype": BFLOAT16, "scale": BFLOAT16},
        },
        "fp8 by columns, float32": {"tokens": 20, "weights": [FLOAT8], "block_size": 0, "dtype": FLOAT32},
        "a tied head, int8": {"tokens": 2, "widths": [131], "weights": [INT8], "transposed": True},
        "odd sizes and zero points": {"tokens": 4, "widths": [67], "weights": [UINT4], "scale": FLOAT32, **odd},
    }
    for name, shape in products.items():
        yield f"WeightMatMul: {name}", partial(matmul, **shape)
    for weight in (FLOAT32, FLOAT16, BFLOAT16):
        yield f"WeightMatMul: float32 over {weight} is exact", partial(keep_every_bit, weight=weight)

    experts: dict[str, dict[str, Any]] = {
        "decode, int4": {"tokens": 1},
        "decode, a row for each choice": {"tokens": 5, "shares_rows": False},
        "decode, split": {"tokens": 2, "inputs": 2048, "outputs": 16},
        "a batch, int4": {"tokens": 70},
        "a prefill": {"tokens": 1600, "inputs": 32, "outputs": 1000},
        "decode, bfloat16": {"tokens": 3, "weight": BFLOAT16, "dtype": BFLOAT16},
        "zero points": {"tokens": 3, "weight": UINT8, "dtype": BFLOAT16, "zero_points": True},
        "odd sizes and zero points": {"tokens": 4, "outputs": 13, "weight": UINT4, "scale": FLOAT32, **odd},
    }
    for name, shape in experts.items():
        yield f"ExpertMatMul: {name}", partial(expert_matmul, **shape)
    yield "ExpertMatMul: bad indices", choose_no_expert
    yield "ExpertMatMul: every choice the same", choose_one_expert

    yield "WeightRows: int8, float16", partial(rows, weight=INT8, dtype=FLOAT16)
    yield "WeightRows: bfloat16, float32", partial(rows, weight=BFLOAT16, dtype=FLOAT32)
    yield "WeightRows: odd int4 rows", partial(rows, weight=INT4, dtype=BFLOAT16, size=75, zero_points=True)


MATMUL_CASES = dict(_cases())
