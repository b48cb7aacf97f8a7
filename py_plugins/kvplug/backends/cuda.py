"""An exported model on ONNX Runtime's CUDA provider, run step by step over caches that stay on the device."""

from collections.abc import Sequence
from pathlib import Path

from kvplug.backends.base import BLOCK_SIZE, Limits, memory_limits
from kvplug.backends.cpu import check_inputs
from kvplug.backends.device_memory import StepMemory, device_caches, free_bytes, move_rows
from kvplug.cuda import driver
from kvplug.dtypes import Array
from kvplug.model.folder import MODEL, cache_output, read_manifest
from kvplug.model.step import Step, checked_step
from kvplug.ort.binding import caches_in_place
from kvplug.ort.cuda_session import bind_views, create_cuda_session, gpu_runtime, ordinal_of
from kvplug.ort.session import plain_errors, quiet_options

CACHE_SHARE = 0.9  # of the free memory: the provider takes a step's activations from the rest


class CudaModel:
    """The weights. Any number of pools, in any threads, can share them."""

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
    """A model with caches of its own."""

    def __init__(self, model: CudaModel, num_blocks: int, block_size: int) -> None:
        self.model, self.num_blocks, self.block_size = model, num_blocks, block_size
        self._binding = model.session.io_binding()
        with driver.on_device(model.ordinal):
            self.caches = device_caches(model.manifest, num_blocks, block_size)
            self._memory = StepMemory(model.manifest.vocab_size)
            updated = {cache_output(name): cache for name, cache in self.caches.items()}
            bind_views(self._binding, model.ordinal, self.caches, updated)

    def run(self, step: Step) -> Array:
        """The logits of the step's `logit_rows`. A bad step changes no cache."""
        step = checked_step(step, self.model.manifest, self.num_blocks, self.block_size)
        with driver.on_device(self.model.ordinal), caches_in_place(), plain_errors("The model failed"):
            inputs = self._memory.upload(step, stream=0)
            logits = inputs.pop("logits")
            bind_views(self._binding, self.model.ordinal, inputs, {"logits": logits})
            self.model.session.run_with_iobinding(self._binding)  # it waits for the provider's stream
            return logits.download()

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        with driver.on_device(self.model.ordinal):
            move_rows(self.caches, moves, stream=0)
