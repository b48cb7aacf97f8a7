"""A model's standard nodes, in NumPy."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32
from kvplug.ops.schema import DOMAIN, FUSED_DOMAIN
from tensorrt_host.life_cycle import blank

OURS = (DOMAIN, FUSED_DOMAIN)
MATMULS = ("MatMul", "Gemm")


class Graph:
    def __init__(self, model):
        self.nodes = list(model.graph.node)
        self.weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.inputs, self.outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
        tensors = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.output)}
        self.types = {name: helper.tensor_dtype_to_np_dtype(tensor.elem_type) for name, tensor in tensors.items()}
        self.shapes = {
            name: tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensors[name].shape.dim)
            for name in self.inputs
        }
        self.plugin_nodes = [index for index, node in enumerate(self.nodes) if node.domain in OURS]
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._evaluators = [node.domain in OURS or ReferenceEvaluator(node, opsets=opsets) for node in self.nodes]
        self._float32_weights = {}

    def compute(self, index, values):
        node = self.nodes[index]
        inputs = {name: values[name] for name in node.input if name}
        with np.errstate(all="ignore"):
            if node.op_type in MATMULS and (dtype := inputs[node.input[0]].dtype) in (FLOAT16, BFLOAT16):
                # A GPU sums in float32 and rounds once. NumPy also has no BLAS for 16-bit types.
                widened = {name: self._as_float32(name, array) for name, array in inputs.items()}
                results = [result.astype(dtype) for result in self._evaluators[index].run(None, widened)]
            else:
                results = self._evaluators[index].run(None, inputs)
        values.update(zip(node.output, results, strict=False))

    def _as_float32(self, name, array):
        if name not in self.weights:
            return array.astype(FLOAT32)
        if name not in self._float32_weights:
            self._float32_weights[name] = array.astype(FLOAT32)
        return self._float32_weights[name]

    def dry_run(self, shapes, plugin_outputs):
        """Every tensor, for inputs of zeros. `plugin_outputs(index, inputs)` stands for one of our nodes."""
        values = self.weights | {name: blank(shapes[name], self.types[name]) for name in self.inputs}
        for index, node in enumerate(self.nodes):
            if index in self.plugin_nodes:
                outputs = plugin_outputs(index, [values[name] for name in node.input])
                values.update(zip(node.output, outputs, strict=True))
            else:
                self.compute(index, values)
        return values
