"""The `cpu` back end: ONNX Runtime's CPU provider, over caches that are written in place."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvplug.backends.base import Limits, allocate_caches, memory_limits
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.memory import aligned_zeros, physical_bytes
from kvplug.model.folder import MANIFEST, MODEL, Manifest, read_manifest
from kvplug.model.sampling import RowSettings
from kvplug.model.spec import BLOCK_SIZE, LOGITS, Step, cache_output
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
    ) -> None:
        """Load the folder's `file` as `create_cpu_session` does, unless a `session` with the same inputs is given."""
        self.manifest = read_manifest(folder)
        self.session = session or create_cpu_session(
            folder / file, quiet_options(threads), streamed=streamed, exact=exact
        )
        check_inputs(self.session, self.manifest, folder / file)

    @property
    def limits(self) -> Limits:
        return memory_limits(self.manifest, physical_bytes())

    def runner(self, num_blocks: int, num_slots: int = 1) -> "CpuRunner":
        return CpuRunner(self, num_blocks, BLOCK_SIZE, num_slots)


class CpuRunner:
    """A `ModelRunner` whose caches are NumPy arrays."""

    def __init__(self, model: CpuModel, num_blocks: int, block_size: int, num_slots: int = 1) -> None:
        self.model = model
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.num_slots = num_slots
        self.states = allocate_caches(model.manifest.spec, num_blocks, block_size, aligned_zeros, num_slots)
        self._binding = model.session.io_binding()
        bind(self._binding, self.states, {cache_output(name): state for name, state in self.states.items()})

    @property
    def caches(self) -> dict[str, Array]:
        """The paged caches among its states."""
        return {cache.name: self.states[cache.name] for cache in self.model.manifest.caches}

    def run(self, step: Step) -> Array:
        step = checked_step(step, self.model.manifest.spec, self.num_blocks, self.block_size, self.num_slots)
        logits = np.empty((len(step.logit_rows), self.model.manifest.vocab_size), np.float32)
        with caches_in_place(), translate_errors("The model failed"):
            for name, array in step.inputs().items():
                self._binding.bind_cpu_input(name, array)
            self._binding.bind_output(LOGITS, "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
            self.model.session.run_with_iobinding(self._binding)
        return logits

    def sample(self, step: Step, rows: Iterable[RowSettings]) -> Array:
        return self.run(step)

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        sources, targets = np.transpose(moves)
        for cache in self.caches.values():
            rows = cache.reshape(self.num_blocks * self.block_size, -1)
            rows[targets] = rows[sources]

    def take_blocks(self, smaller: "CpuRunner") -> None:
        for name, state in self.states.items():
            old = smaller.states.pop(name)  # freed one by one, so memory never holds two copies
            state[: len(old)] = old


def check_inputs(session: Any, manifest: Manifest, path: Path) -> None:
    """Refuse a session whose inputs are not those of the manifest."""
    if odd := set(manifest.spec.input_names) ^ {tensor.name for tensor in session.get_inputs()}:
        raise KvplugError(f"{path.name} and {MANIFEST} in {path.parent} disagree about the input {min(odd)}.")
