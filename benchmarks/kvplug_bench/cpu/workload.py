"""The attention steps that are timed on the CPU."""

from dataclasses import dataclass, replace

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, DType
from kvplug_bench.workload import Workload

CACHE_TYPES = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16, "int8": INT8, "fp8": FLOAT8}


@dataclass(frozen=True)
class CpuWorkload(Workload):
    cache: str = "float32"
    kind: str = "decode"  # or drafts, prefill, write

    @property
    def title(self) -> str:
        return f"{self.kind} {self.sizes}, {self.cache}"

    @property
    def activation(self) -> DType:
        return BFLOAT16 if self.kind == "prefill" and self.cache == "bfloat16" else FLOAT32

    @property
    def cache_bytes(self) -> int:
        return self.cache_elements * CACHE_TYPES[self.cache].itemsize

    @property
    def flops(self) -> int:
        return 0 if self.kind == "write" else super().flops

    @property
    def baseline(self) -> "CpuWorkload | None":
        """The step of kvplug's own to compare with: one token for drafts, and float32 for a narrow cache's decode."""
        if self.kind == "drafts":
            return replace(self, kind="decode", queries=1)
        return replace(self, cache="float32") if self.kind == "decode" and self.cache != "float32" else None


@dataclass(frozen=True)
class LatentWorkload:
    """A step of MLA: a prompt's attention alone, or one token through a whole attention layer.

    The sizes are DeepSeek-V2-Lite's.
    """

    context: int
    queries: int
    heads: int = 16
    nope_size: int = 128
    rotary_size: int = 64
    value_size: int = 128
    latent_size: int = 512
    hidden_size: int = 2048
    cache: str = "float32"

    @property
    def kind(self) -> str:
        return "layer" if self.queries == 1 else "prefill"

    @property
    def title(self) -> str:
        step = "layer decode" if self.kind == "layer" else "prefill"
        return f"MLA {step}, {self.heads} heads at {self.context}, {self.cache}"

    @property
    def key_size(self) -> int:
        return self.nope_size + self.rotary_size

    @property
    def row_size(self) -> int:
        return self.latent_size + self.rotary_size

    @property
    def weights(self) -> int:
        """The number of weights in the layer's projections."""
        outer = self.hidden_size * (self.heads * (self.key_size + self.value_size) + self.row_size)
        return outer + self.latent_size * self.heads * (self.nope_size + self.value_size)

    @property
    def cache_bytes(self) -> int:
        """The bytes that a decode step reads: the cache, and the layer's weights."""
        return 4 * (self.weights + self.context * self.row_size)

    @property
    def flops(self) -> int:
        if self.kind == "layer":
            return 2 * (self.weights + self.context * self.heads * (self.row_size + self.latent_size))
        return self.context * (self.context + 1) * self.heads * (self.key_size + self.value_size)


AnyWorkload = CpuWorkload | LatentWorkload
