"""Steps of latent attention at DeepSeek's sizes. `keys` and `values` are what plain attention would be given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT8, Array
from kvplug_bench.cpu.workload import CONTEXT, PREFILL
from kvplug_bench.gpu.workload import BATCHES, BatchWorkload

NOPE, ROTARY, VALUE, LATENT = 128, 64, 128, 512
HEADS = (16, 128)  # of DeepSeek-V2-Lite, and of V3


@dataclass(frozen=True)
class MLADecodeWorkload(BatchWorkload):
    @property
    def title(self) -> str:
        return f"MLA {super().title}"

    @property
    def variant(self) -> Variant:
        return Variant("MLADecode", self.activation, self.cache, self.size, LATENT)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"latent_size": LATENT, "scale": self.size**-0.5}

    @property
    def value_size(self) -> int:
        return LATENT

    @property
    def cache_bytes(self) -> int:
        return super().cache_bytes // 2

    @cached_property
    def values(self) -> Array:
        return self.keys[..., :LATENT]

    @cached_property
    def paged_caches(self) -> list[Array]:
        return [self.paged(self.keys)]


@dataclass(frozen=True)
class MLAPrefillWorkload(BatchWorkload):
    @property
    def title(self) -> str:
        return f"MLA {super().title}"

    @property
    def variant(self) -> Variant:
        return Variant("MLAPrefill", self.activation, self.cache, NOPE, VALUE, ROTARY, LATENT + ROTARY)

    @property
    def value_size(self) -> int:
        return VALUE

    @property
    def cache_bytes(self) -> int:
        return self.batch * self.context * (self.kv_heads * (NOPE + VALUE) + ROTARY) * self.cache.itemsize

    @cached_property
    def keys(self) -> Array:
        keys = self._normal(1, self.context, self.kv_heads)
        keys[..., NOPE:] = keys[:, :1, NOPE:]
        return keys

    @cached_property
    def values(self) -> Array:
        return self._normal(2, self.context, self.kv_heads)[..., :VALUE]

    @cached_property
    def paged_caches(self) -> list[Array]:
        return [self.paged(np.pad(self.keys[:, :1, NOPE:], [(0, 0), (0, 0), (LATENT, 0)]))]


def mla_workloads(
    context: int = CONTEXT, prefill: int = PREFILL, batches: Sequence[int] = ()
) -> Iterator[BatchWorkload]:
    batches = batches or BATCHES
    for heads in HEADS:
        decode = MLADecodeWorkload(heads, 1, LATENT + ROTARY, context, 1)
        yield from (replace(decode, batch=batch) for batch in sorted({min(batches), max(batches)}))
        yield replace(decode, batch=max(batches), cache=FLOAT8)
        yield MLAPrefillWorkload(heads, heads, NOPE + ROTARY, prefill, prefill)
    yield MLADecodeWorkload(HEADS[0], 1, LATENT + ROTARY, 8 * context, 1)
    yield MLAPrefillWorkload(HEADS[0], HEADS[0], NOPE + ROTARY, 4 * prefill, 4 * prefill)
