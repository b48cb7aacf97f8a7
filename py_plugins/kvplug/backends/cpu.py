"""An exported model on ONNX Runtime, run step by step over caches that stay in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvplug.backends.base import BLOCK_SIZE, Limits, memory_limits
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.memory import aligned_zeros, allocating_cache, physical_bytes
from kvplug.model.folder import CACHE_TYPES, MANIFEST, MODEL, Manifest, cache_output, read_manifest
from kvplug.model.step import Step, checked_step, input_names
from kvplug.ort.binding import bind, caches_in_place
from kvplug.ort.huge_pages import on_huge_pages
from kvplug.ort.session import create_cpu_session, plain_errors, quiet_options


class CpuModel:
    """The weights. Any number of pools, in any threads, can share them."""

    def __init__(self, folder: Path, threads: int | None = None, file: str = MODEL) -> None:
        self.manifest = read_manifest(folder)
        with on_huge_pages():
            self.session = create_cpu_session(folder / file, quiet_options(threads))
        check_inputs(self.session, self.manifest, folder / file)

    @property
    def limits(self) -> Limits:
        return memory_limits(self.manifest, physical_bytes())

    def runner(self, num_blocks: int) -> "CpuRunner":
        return CpuRunner(self, num_blocks, BLOCK_SIZE)


class CpuRunner:
    """A model with caches of its own."""

    def __init__(self, model: CpuModel, num_blocks: int, block_size: int) -> None:
        self.model, self.num_blocks, self.block_size = model, num_blocks, block_size
        with allocating_cache(num_blocks * block_size, model.manifest.cache_bytes_per_token):
            self.caches = {
                cache.name: aligned_zeros(
                    (num_blocks, block_size, cache.kv_heads, cache.head_size), CACHE_TYPES[cache.dtype]
                )
                for cache in model.manifest.caches
            }
        self._binding = model.session.io_binding()
        bind(self._binding, self.caches, {cache_output(name): cache for name, cache in self.caches.items()})

    def run(self, step: Step) -> Array:
        """The logits of the step's `logit_rows`. A bad step changes no cache."""
        step = checked_step(step, self.model.manifest, self.num_blocks, self.block_size)
        logits = np.empty((len(step.logit_rows), self.model.manifest.vocab_size), np.float32)
        with caches_in_place(), plain_errors("The model failed"):
            bind(self._binding, step.inputs(), {"logits": logits})
            self.model.session.run_with_iobinding(self._binding)
        return logits

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        sources, targets = np.transpose(moves)
        for cache in self.caches.values():
            rows = cache.reshape(self.num_blocks * self.block_size, -1)
            rows[targets] = rows[sources]


def check_inputs(session: Any, manifest: Manifest, path: Path) -> None:
    listed = {*input_names(manifest), *(cache.name for cache in manifest.caches)}
    if odd := listed ^ {tensor.name for tensor in session.get_inputs()}:
        raise KvplugError(f"{path.name} and {MANIFEST} in {path.parent} disagree about the input {min(odd)}.")
