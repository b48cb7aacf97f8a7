"""Stored weights: calls of the ops that read them, as shapes alone, and small graphs that hold them."""

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT64
from kvplug.graph.metadata import MAX_CONTEXT_KEY
from kvplug.graph.toolkit import Builder, Weight, read_weight
from kvplug.ops.checks import check_call
from kvplug.ops.fused import EXPERT_MATMUL, WEIGHT_MATMUL, WEIGHT_ROWS
from kvplug.ops.fused.matrices import INT4, QUANTISED_TYPES, UINT4, form_attributes
from kvplug.ops.schema import TensorSpec


def _matrix(index, weight, inputs, columns, block_size=32, scale=FLOAT16, zero_points=False):
    is_quantised = weight in QUANTISED_TYPES
    per_element = 2 if weight in (INT4, UINT4) else 1
    blocks = -(-inputs // block_size) * columns
    specs = [
        TensorSpec(INT8 if is_quantised else weight, (-(-inputs * columns // per_element),)),
        TensorSpec(scale, (blocks if is_quantised else 1,)),
        TensorSpec(INT8, (-(-blocks // per_element) if zero_points else 1,)),
    ]
    return specs, {"has_zero_points": int(zero_points), **form_attributes(index, weight, block_size)}


def matmul_call(tokens, dtype, inputs, widths, weights, transposed=False, **form):
    specs = [TensorSpec(dtype, (tokens, inputs))]
    attributes = {"input_size": inputs, "output_size": sum(widths), "transposed": int(transposed)}
    for index, (width, weight) in enumerate(zip(widths, weights, strict=True)):
        parts, own = _matrix(index, weight, inputs, width, **form)
        specs += parts
        attributes |= own | ({f"output_size_{index}": width} if index else {})
    return WEIGHT_MATMUL, check_call(WEIGHT_MATMUL, specs, attributes)


def expert_call(tokens, dtype, inputs, outputs, weight, experts=64, top_k=6, **form):
    parts, own = _matrix(0, weight, inputs, experts * outputs, **form)
    specs = [TensorSpec(dtype, (tokens, 1, inputs)), TensorSpec(INT64, (tokens, top_k)), *parts]
    sizes = {"num_experts": experts, "input_size": inputs, "output_size": outputs}
    return EXPERT_MATMUL, check_call(EXPERT_MATMUL, specs, sizes | own)


def weight_calls(tokens, dtype):
    parts, own = _matrix(0, INT8, 576, 1000)
    specs = [TensorSpec(INT64, (tokens,)), TensorSpec(dtype, (1,)), *parts]
    return [
        matmul_call(tokens, dtype, 4096, [4096, 1024, 512], [INT4, INT8, INT4]),
        matmul_call(tokens, dtype, 576, [49152], [INT8], transposed=True),
        matmul_call(tokens, dtype, 2050, [259], [UINT4], block_size=128, scale=FLOAT32, zero_points=True),
        expert_call(tokens, dtype, 2048, 2816, dtype),
        expert_call(tokens, dtype, 4096, 512, FLOAT8, experts=8, top_k=2, block_size=4096, scale=BFLOAT16),
        (WEIGHT_ROWS, check_call(WEIGHT_ROWS, specs, {"table_rows": 1000, "size": 576} | own)),
    ]


class TiedModel:
    """A graph of an embedding, matmuls and a tied LM head, marked as an export."""

    def __init__(self, dtype=FLOAT32):
        self.dtype = ir.DataType.from_numpy(dtype)
        self.ids = ir.val("ids", ir.DataType.INT64, ["tokens"])
        self.op = Builder(ir.Graph([self.ids], [], nodes=[], opset_imports={"": 21}, name="tied"))
        self._random = np.random.default_rng(0)

    def weight(self, stored, shape, block_size=32, axis=0, zero_points=False, sign=1):
        """With a `block_size` of 0, there is a scale for each index of `axis`."""

        def values(shape):
            low = 0 if stored.name.startswith("u") else -8
            return self._constant(self._random.integers(low, low + 16, shape).astype(np.float32).astype(stored))

        if stored not in QUANTISED_TYPES:
            return Weight(self._constant((self._random.standard_normal(shape) / 8).astype(stored)), self.dtype)
        blocks = list(shape) if block_size else [shape[axis]]
        if block_size:
            blocks[axis] = -(-shape[axis] // block_size)
        scale_type = BFLOAT16 if self.dtype == ir.DataType.BFLOAT16 else FLOAT16
        scales = self._constant((sign * self._random.uniform(0.01, 0.03, blocks)).astype(scale_type))
        return Weight(values(shape), self.dtype, scales, values(blocks) if zero_points else None, axis, block_size)

    def model(self, table, matrices):
        """The matrices in an inner list read the same rows, as Q, K and V do."""
        op = self.op
        rows = read_weight(op, table)
        hidden = self._typed(op("Unsqueeze", op("Gather", rows, self.ids), [0]), 1, "tokens", table.shape[1])
        for matrix in matrices:
            siblings = matrix if isinstance(matrix, list) else [matrix]
            shape = 1, "tokens", siblings[0].shape[1]
            products = [self._typed(op("MatMul", hidden, read_weight(op, each)), *shape) for each in siblings]
            hidden = self._typed(op("Max", *products), *shape) if products[1:] else products[0]
        logits = self._typed(op("MatMul", hidden, op("Transpose", rows, perm=[1, 0])), 1, "tokens", table.shape[0])
        logits.name = "logits"
        op.graph.outputs.append(logits)
        return ir.Model(op.graph, ir_version=10, metadata_props={MAX_CONTEXT_KEY: "1"})

    def _constant(self, array):
        return self.op.initializer(ir.tensor(array))

    def _typed(self, value, *shape):
        value.type = ir.TensorType(self.dtype)
        value.shape = ir.Shape(shape)
        return value


def evaluated(model, ids):
    """The logits by ONNX's own definitions."""
    return ReferenceEvaluator(ir.to_proto(model)).run(None, {"ids": ids})[0]
