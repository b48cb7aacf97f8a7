"""One attention layer over a packed QKV projection: prefill, decode, and a second question after a shared prefix."""

import numpy as np
from numpy.typing import NDArray

import kvplug

HEADS, KV_HEADS, SIZE, BATCH, PREFIX = 8, 2, 64, 2, 100
random = np.random.default_rng(0)


def projection(tokens: int) -> NDArray[np.float32]:
    """In a model, this is the hidden states times the joined Q, K and V weights, with the rotary embedding applied."""
    return random.standard_normal((BATCH, tokens, (HEADS + 2 * KV_HEADS) * SIZE), np.float32)


def prefill(qkv: NDArray[np.float32]) -> NDArray[np.float32]:
    out = np.empty((*qkv.shape[:2], HEADS * SIZE), np.float32)
    layer.prefill(qkv, out)
    return out


layer = kvplug.PackedQKVAttention(HEADS, KV_HEADS, SIZE)
layer.initialize_kv_cache(BATCH, max_len=256)

prefix, question = projection(PREFIX), projection(12)
prefill(prefix)
token_out = np.empty((BATCH, 1, HEADS * SIZE), np.float32)
for position in range(PREFIX, PREFIX + 20):
    layer.decode(projection(1), token_out, position)

# The prefix stays in the cache, and only the question is computed.
layer.rewind_kv_cache(PREFIX)
reused = prefill(question)

layer.reset_kv_cache()
afresh = prefill(np.concatenate([prefix, question], axis=1))[:, PREFIX:]
print("Largest difference from computing the prefix again:", np.abs(reused - afresh).max())
