"""One attention layer over a packed QKV projection: prefill, decode, and a second question after a shared prefix."""

import numpy as np
from numpy.typing import NDArray

import kvplug

HEADS = 8
KV_HEADS = 2
SIZE = 64
BATCH = 2
PREFIX = 100
random = np.random.default_rng(0)


def projection(tokens: int) -> NDArray[np.float32]:
    """Return random values in the place of a model's fused QKV projection, after its rotary embedding."""
    return random.standard_normal((BATCH, tokens, (HEADS + 2 * KV_HEADS) * SIZE), np.float32)


def prefill(qkv: NDArray[np.float32]) -> NDArray[np.float32]:
    out = np.empty((*qkv.shape[:2], HEADS * SIZE), np.float32)
    layer.prefill(qkv, out)
    return out


layer = kvplug.PackedQKVAttention(HEADS, KV_HEADS, SIZE)
layer.initialize_kv_cache(BATCH, max_len=256)

prefix = projection(PREFIX)
question = projection(12)
prefill(prefix)
token_out = np.empty((BATCH, 1, HEADS * SIZE), np.float32)
for position in range(PREFIX, PREFIX + 20):
    layer.decode(projection(1), token_out, position)

# The prefix stays in the cache, and only the question is computed.
layer.rewind_kv_cache(PREFIX)
reused = prefill(question)

layer.reset_kv_cache()
recomputed = prefill(np.concatenate([prefix, question], axis=1))[:, PREFIX:]
print("Largest difference from computing the prefix again:", np.abs(reused - recomputed).max())
