"""Steps of latent attention at DeepSeek's sizes. `keys` and `values` are what plain attention would be given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import Array
from kvplug_bench.gpu.workload import GpuWorkload

NOPE = 128
ROTARY = 64
VALUE = 128
LATENT = 512


@dataclass(frozen=True)
class MLADecodeWorkload(GpuWorkload):
    @property
    def variant(self) -> Variant:
        return Variant("MLADecode", self.activation, self.cache, self.size, LATENT)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"latent_size": LATENT, "scale": self.size**-0.5}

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
class MLAPrefillWorkload(GpuWorkload):
    @property
    def variant(self) -> Variant:
        return Variant("MLAPrefill", self.activation, self.cache, NOPE, VALUE, ROTARY, LATENT + ROTARY)

    @property
    def cache_bytes(self) -> int:
        return self.batch * self.context * (self.kv_heads * (NOPE + VALUE) + ROTARY) * self.cache.itemsize

    @cached_property
    def keys(self) -> Array:
        keys = self._normal(1, self.context, self.kv_heads)
        keys[..., NOPE:] = keys[:, :1, NOPE:]
        return keys

    @cached_property
    def paged_caches(self) -> list[Array]:
        return [self.paged(np.pad(self.keys[:, :1, NOPE:], [(0, 0), (0, 0), (LATENT, 0)]))]
