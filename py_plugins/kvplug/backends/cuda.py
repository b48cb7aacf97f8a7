"""The `cuda` back end: ONNX Runtime's CUDA provider, over caches that stay on the device."""

from collections.abc import Sequence
from pathlib import Path

from kvplug.backends.base import Limits, allocate_caches, memory_limits
from kvplug.backends.cpu import check_inputs
from kvplug.backends.device_memory import StepMemory, free_bytes, move_rows
from kvplug.cuda import driver
from kvplug.cuda.memory import empty
from kvplug.dtypes import Array
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import BLOCK_SIZE, LOGITS, Step, cache_output
from kvplug.model.step import checked_step
from kvplug.ort.binding import caches_in_place
from kvplug.ort.cuda_session import bind_views, create_cuda_session, gpu_runtime, ordinal_of
from kvplug.ort.session import quiet_options, translate_errors

CACHE_SHARE = 0.9  # of the free memory: the provider takes a step's activations from the rest


class CudaModel:
    """A `Model` in a session on the CUDA provider."""

    def __init__(self, folder: Path, file: str = MODEL) -> None:
        self.manifest = read_manifest(folder)
        gpu_runtime()  # before the options, whose remedy for a missing ONNX Runtime is the CPU's
        self.session = create_cuda_session(folder / file, quiet_options())
        self.ordinal = ordinal_of(self.session)
        check_inputs(self.session, self.manifest, folder / file)

    @property
    def limits(self) -> Limits:
        with driver.on_device(self.ordinal):
            return memory_limits(self.manifest, int(CACHE_SHARE * free_bytes()))

    def runner(self, num_blocks: int) -> "CudaRunner":
        return CudaRunner(self, num_blocks, BLOCK_SIZE)


class CudaRunner:
    """A `ModelRunner` whose caches are in device memory."""

    def __init__(self, model: CudaModel, num_blocks: int, block_size: int) -> None:
        self.model = model
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._binding = model.session.io_binding()
        with driver.on_device(model.ordinal):
            self.caches = allocate_caches(model.manifest.spec, num_blocks, block_size, empty)
            self._memory = StepMemory(model.manifest.vocab_size)
            updated = {cache_output(name): cache for name, cache in self.caches.items()}
            bind_views(self._binding, model.ordinal, self.caches, updated)

    def run(self, step: Step) -> Array:
        step = checked_step(step, self.model.manifest.spec, self.num_blocks, self.block_size)
        with driver.on_device(self.model.ordinal), caches_in_place(), translate_errors("The model failed"):
            inputs = self._memory.upload(step, stream=0)
            logits = inputs.pop(LOGITS)
            bind_views(self._binding, self.model.ordinal, inputs, {LOGITS: logits})
            self.model.session.run_with_iobinding(self._binding)  # it waits for the provider's stream
            return logits.download()

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        with driver.on_device(self.model.ordinal):
            move_rows(self.caches, moves, stream=0)
