"""MLAPrefill over a prompt in two chunks of keys, joined by MergeAttention, beside attention over whole keys."""

import numpy as np
import onnx

import kvplug

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "kvplug" : 1]>
chunks (
    float[T, 4, 192] q, float[N, 16, 1, 576] cache, int32[B, M] table, int32[C] bounds,
    float[P, 4, 128] past_k, float[P, 4, 128] past_v, int32[C] past_bounds,
    float[T, 4, 128] new_k, float[T, 4, 128] new_v, int32[B] offsets
) => (float[T, 4, 128] output) {
    past, past_lse = kvplug.MLAPrefill<causal = 0, return_lse = 1>(q, past_k, past_v, cache, table, bounds, past_bounds)
    new, new_lse = kvplug.MLAPrefill<return_lse = 1>(q, new_k, new_v, cache, table, bounds, bounds, offsets)
    output, lse = kvplug.MergeAttention(past, past_lse, new, new_lse)
}
"""
PAST, NEW = 20, 12

random = np.random.default_rng(0)
q = random.standard_normal((NEW, 4, 192), np.float32)
# The cache has 576 values a token: a latent of 512, and a rotary key of 64. This sequence is in blocks 0 and 1.
cache = random.standard_normal((2, 16, 1, 576), np.float32)
latent, rotary = np.split(cache.reshape(PAST + NEW, 576), [512], axis=1)
up_projection = random.standard_normal((512, 4 * 256), np.float32) / 512**0.5
k_nope, v = (half.copy() for half in np.split((latent @ up_projection).reshape(-1, 4, 256), 2, axis=2))

indices = {"table": [[0, 1]], "bounds": [0, NEW], "past_bounds": [0, PAST], "offsets": [PAST]}
inputs = {
    "q": q,
    "cache": cache,
    "past_k": k_nope[:PAST],
    "past_v": v[:PAST],
    "new_k": k_nope[PAST:],
    "new_v": v[PAST:],
}
session = kvplug.ort.create_session(onnx.parser.parse_model(MODEL).SerializeToString())
(output,) = session.run(None, inputs | {name: np.array(values, np.int32) for name, values in indices.items()})

keys = np.concatenate([k_nope, rotary[:, None].repeat(4, axis=1)], axis=2)
weights = np.exp(np.einsum("thd,khd->htk", q, keys) / 192**0.5) * np.tri(NEW, PAST + NEW, PAST)
expected = np.einsum("htk,khd->thd", weights / weights.sum(axis=2, keepdims=True), v)
print("Largest difference from attention over whole keys:", np.abs(output - expected).max())
