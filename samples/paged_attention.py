"""Use the ops in a graph of your own: write a prompt's keys into a paged cache, and attend to them."""

import numpy as np
import onnx

import kvplug

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "kvplug" : 1]>
attention (
    float[T, 8, 64] query, float[T, 2, 64] key, float[T, 2, 64] value,
    float[N, 16, 2, 64] keys, float[N, 16, 2, 64] values,
    int32[T] slots, int32[B, M] table, int32[B] lengths, int32[C] bounds
) => (float[T, 8, 64] output, float[N, 16, 2, 64] keys_out, float[N, 16, 2, 64] values_out) {
    keys_out, values_out = kvplug.ReshapeAndCache(key, keys, slots, value, values)
    output = kvplug.XQAAttention<window = 8>(query, keys_out, values_out, table, lengths, bounds)
}
"""

random = np.random.default_rng(0)
query, key, value = (random.standard_normal((20, heads, 64), np.float32) for heads in (8, 2, 2))
keys, values = np.zeros((2, 4, 16, 2, 64), np.float32)
# One sequence of 20 tokens, in blocks 3 and 1.
table, lengths, bounds = (np.array(indices, np.int32) for indices in ([[3, 1]], [20], [0, 20]))
positions = np.arange(20, dtype=np.int32)
slots = table[0, positions // 16] * 16 + positions % 16

session = kvplug.ort.create_session(onnx.parser.parse_model(MODEL).SerializeToString())
binding = session.io_binding()
for tensor, array in zip(
    session.get_inputs(), (query, key, value, keys, values, slots, table, lengths, bounds), strict=True
):
    binding.bind_cpu_input(tensor.name, array)
binding.bind_output("output")
for name, cache in (("keys_out", keys), ("values_out", values)):
    binding.bind_output(name, "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
session.run_with_iobinding(binding)

(expected,) = kvplug.ops.reference("XQAAttention", query, keys, values, table, lengths, bounds, window=8)
print("Largest difference from the reference:", np.abs(binding.get_outputs()[0].numpy() - expected).max())
