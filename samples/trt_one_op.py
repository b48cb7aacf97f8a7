"""Build a TensorRT engine from one XQAAttention node with TensorRT's own API, run it, and check it.

It needs a GPU, and kvplug's `tensorrt` extra.
"""

import numpy as np
import tensorrt as trt
from cuda.bindings import driver
from onnx import TensorProto, helper

import kvplug

HEADS, KV_HEADS, SIZE, BLOCK_SIZE = 8, 2, 64, 16
rng = np.random.default_rng(0)

# Two sequences, of 40 and 9 tokens, each decode one token.
inputs: dict[str, np.ndarray] = {
    "query": rng.standard_normal((2, HEADS, SIZE)).astype(np.float16),
    "key_cache": rng.standard_normal((4, BLOCK_SIZE, KV_HEADS, SIZE)).astype(np.float16),
    "value_cache": rng.standard_normal((4, BLOCK_SIZE, KV_HEADS, SIZE)).astype(np.float16),
    "block_table": np.array([[3, 0, 2], [1, -1, -1]], np.int32),
    "seq_lens": np.array([40, 9], np.int32),
    "cu_seqlens_q": np.array([0, 1, 2], np.int32),
}
output = np.zeros_like(inputs["query"])
graph = helper.make_graph(
    [helper.make_node("XQAAttention", list(inputs), ["output"], domain=kvplug.ops.DOMAIN, window=32)],
    "attention",
    [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ],
    [helper.make_tensor_value_info("output", TensorProto.FLOAT16, output.shape)],
)
opsets = [helper.make_opsetid("", 21), helper.make_opsetid(kvplug.ops.DOMAIN, kvplug.ops.OPSET)]
model = helper.make_model(graph, opset_imports=opsets)

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])

kvplug.trt.register()  # before parsing a model, and again in any process that loads the engine
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
if not parser.parse(model.SerializeToString()):
    raise SystemExit(parser.get_error(0).desc())
serialised = builder.build_serialized_network(network, builder.create_builder_config())

runtime = trt.Runtime(logger)
engine = runtime.deserialize_cuda_engine(serialised)
context = engine.create_execution_context()
for name, array in (inputs | {"output": output}).items():
    _, address = driver.cuMemAlloc(array.nbytes)
    driver.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes)
    context.set_tensor_address(name, int(address))
if not context.execute_async_v3(0):
    raise SystemExit("The engine failed.")
driver.cuMemcpyDtoH(output.ctypes.data, context.get_tensor_address("output"), output.nbytes)

(expected,) = kvplug.ops.reference("XQAAttention", *inputs.values(), window=32)
print("Largest difference from the reference:", np.abs(output - expected).max())
