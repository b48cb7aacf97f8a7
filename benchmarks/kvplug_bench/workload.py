"""The sizes of an attention step, and the defaults that the CPU and GPU benchmarks share."""

from dataclasses import dataclass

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
