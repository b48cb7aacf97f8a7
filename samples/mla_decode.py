"""MLADecode: one token attends to the compressed cache, with the up-projections moved to the query and the output."""

import numpy as np
import onnx

import kvplug

HEADS, LENGTH, SCALE = 16, 40, 192**-0.5
MODEL = f"""
<ir_version: 10, opset_import: ["" : 21, "kvplug" : 1]>
decode (
    float[T, 16, 576] q, float[N, 16, 1, 576] cache, int32[B, M] table, int32[B] lengths, int32[C] bounds
) => (float[T, 16, 512] output) {{
    output = kvplug.MLADecode<latent_size = 512, scale = {SCALE}>(q, cache, table, lengths, bounds)
}}
"""

random = np.random.default_rng(0)
q_nope, q_rotary = np.split(random.standard_normal((HEADS, 192), np.float32), [128], axis=1)
key_up, value_up = random.standard_normal((2, HEADS, 128, 512), np.float32) / 512**0.5
cache = random.standard_normal((3, 16, 1, 576), np.float32)

absorbed = np.concatenate([np.einsum("hd,hdr->hr", q_nope, key_up), q_rotary], axis=1)
indices = {"table": [[0, 1, 2]], "lengths": [LENGTH], "bounds": [0, 1]}
inputs = {"q": absorbed[None], "cache": cache} | {name: np.array(values, np.int32) for name, values in indices.items()}
session = kvplug.ort.create_session(onnx.parser.parse_model(MODEL).SerializeToString())
output = np.einsum("hr,hdr->hd", session.run(None, inputs)[0][0], value_up)

# The same the slow way, which up-projects every cached token.
latent, rotary = np.split(cache.reshape(-1, 576)[:LENGTH], [512], axis=1)
k_nope, v = key_up @ latent.T, value_up @ latent.T
weights = np.exp(SCALE * (np.einsum("hd,hdk->hk", q_nope, k_nope) + q_rotary @ rotary.T))
expected = np.einsum("hk,hdk->hd", weights / weights.sum(axis=1, keepdims=True), v)
print("Largest difference from attention over whole keys:", np.abs(output - expected).max())
