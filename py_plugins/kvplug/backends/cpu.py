"""The `cpu` back end: ONNX Runtime's CPU provider, over caches that are written in place."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvplug.backends.base import Limits, memory_limits
from kvplug.backends.states import Moves, States
from kvplug.backends.windows import window_pass
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.memory import cache_zeros, physical_bytes
from kvplug.model.folder import MANIFEST, MODEL, Manifest, read_manifest
from kvplug.model.sampling import RowSettings
from kvplug.model.spec import BLOCK_SIZE, LOGITS, CacheSize, Step, cache_output
from kvplug.model.step import checked_step
from kvplug.ort.binding import bind, caches_in_place
from kvplug.ort.session import create_cpu_session, quiet_options, translate_errors


class CpuModel:
    """A `Model` in a session on the CPU provider."""

    def __init__(
        self,
        folder: Path,
        threads: int | None = None,
        file: str = MODEL,
        session: Any = None,
        *,
        streamed: bool = False,
        exact: bool = False,
        windows: bool = False,
    ) -> None:
        """Load the folder's `file` as `create_cpu_session` does, unless a `session` with the same inputs is given.

        With `windows`, the file's window layers get a pool of their own.
        """
        manifest = read_manifest(folder)
        self.manifest, first_pass = window_pass(manifest, folder / file) if windows else (manifest, None)
        self.session = session or create_cpu_session(
            folder / file, quiet_options(threads), streamed=streamed, exact=exact, first_pass=first_pass
        )
        check_inputs(self.session, self.manifest, folder / file)

    @property
    def limits(self) -> Limits:
        return memory_limits(self.manifest, physical_bytes())

    def runner(self, num_blocks: int, num_slots: int = 1, num_window_blocks: int | None = None) -> "CpuRunner":
        return CpuRunner(self, num_blocks, BLOCK_SIZE, num_slots, num_window_blocks)


class CpuRunner:
    """A `ModelRunner` whose caches are NumPy arrays."""

    def __init__(
        self,
        model: CpuModel,
        num_blocks: int,
        block_size: int,
        num_slots: int = 1,
        num_window_blocks: int | None = None,
    ) -> None:
        size = CacheSize(num_blocks, num_slots, num_window_blocks or num_blocks)
        self.model = model
        self.block_size = block_size
        self.states = States(model.manifest.spec, size, block_size, cache_zeros)
        self._binding = model.session.io_binding()
        self._bind_states()

    @property
    def size(self) -> CacheSize:
        return self.states.size

    @property
    def caches(self) -> dict[str, Array]:
        return self.states.caches

    def run(self, step: Step) -> Array:
        step = checked_step(step, self.model.manifest.spec, self.size, self.block_size)
        logits = np.empty((len(step.logit_rows), self.model.manifest.vocab_size), np.float32)
        with caches_in_place(), translate_errors("The model failed"):
            for name, array in step.inputs().items():
                self._binding.bind_cpu_input(name, array)
            self._binding.bind_output(LOGITS, "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
            self.model.session.run_with_iobinding(self._binding)
        return logits

    def sample(self, step: Step, rows: Iterable[RowSettings]) -> Array:
        return self.run(step)

    def move_rows(self, moves: Moves) -> None:
        for cache in self.model.manifest.caches:
            if own := moves.get(cache.counted_by):
                sources, targets = np.transpose(own)
                rows = self.states.buffers[cache.name].reshape(-1, cache.row_size)
                rows[targets] = rows[sources]

    def resize(self, size: CacheSize, moves: Moves) -> None:
        self.states.resize(size, moves, copy_blocks)
        self._bind_states()

    def _bind_states(self) -> None:
        buffers = self.states.buffers
        bind(self._binding, buffers, {cache_output(name): buffer for name, buffer in buffers.items()})


def copy_blocks(new: Array, old: Array, moves: Sequence[tuple[int, int]]) -> None:
    """Copy the blocks that both arrays have, and then those that move."""
    kept = min(len(new), len(old))
    new[:kept] = old[:kept]
    for source, target in moves:
        new[target] = old[source]


def check_inputs(session: Any, manifest: Manifest, path: Path) -> None:
    """Refuse a session whose inputs are not those of the manifest."""
    if odd := set(manifest.spec.input_names) ^ {tensor.name for tensor in session.get_inputs()}:
        raise KvplugError(f"{path.name} and {MANIFEST} in {path.parent} disagree about the input {min(odd)}.")
