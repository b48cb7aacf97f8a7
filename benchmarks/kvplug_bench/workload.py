"""The sizes and indices of an attention step, and the defaults that the CPU and GPU benchmarks share."""

from dataclasses import dataclass

import numpy as np

from kvplug.dtypes import Array

BLOCK_SIZE = 16
SHAPES = ((32, 8, 128), (9, 3, 64))  # heads, KV heads, head size
CONTEXT = 4096
PREFILL = 2048
DRAFT_TOKENS = 8
ROUNDS = 9


@dataclass(frozen=True)
class Workload:
    """`queries` new tokens at the end of each of `batch` sequences of `context` tokens."""

    heads: int
    kv_heads: int
    size: int
    context: int
    queries: int
    batch: int = 1

    @property
    def is_decode(self) -> bool:
        return self.queries == 1

    @property
    def sizes(self) -> str:
        return f"{self.heads}/{self.kv_heads}/{self.size}, {self.batch} x {self.context}"

    @property
    def value_size(self) -> int:
        return self.size

    @property
    def cache_elements(self) -> int:
        return 2 * self.batch * self.context * self.kv_heads * self.size

    @property
    def flops(self) -> int:
        """The operations of the two matmuls, over the keys that the causal mask shows."""
        pairs = self.queries * self.context - self.queries * (self.queries - 1) // 2
        return 2 * self.batch * pairs * self.heads * (self.size + self.value_size)

    @property
    def seq_lens(self) -> Array:
        return np.full(self.batch, self.context, np.int32)

    @property
    def cu_seqlens_q(self) -> Array:
        return np.arange(self.batch + 1, dtype=np.int32) * self.queries


def shuffled_blocks(context: int, batch: int = 1, spare_blocks: int = 0) -> tuple[Array, Array]:
    """Return a shuffled block table, and the slot of each token of each sequence."""
    used = batch * -(-context // BLOCK_SIZE)
    table = np.random.default_rng(0).permutation(used + spare_blocks)[:used].astype(np.int32).reshape(batch, -1)
    positions = np.arange(context, dtype=np.int32)
    return table, table[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
