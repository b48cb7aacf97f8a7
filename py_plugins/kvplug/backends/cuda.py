"""The `cuda` back end: ONNX Runtime's CUDA provider, over caches that stay on the device.

kvplug captures the provider's work itself, on a stream that it gives the session, and does not use `enable_cuda_graph`.
The provider's own graphs belong to the thread that captured them, last as long as the session, and cannot hold the
sampling kernel.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from kvplug.backends.base import Limits, memory_limits
from kvplug.backends.buckets import BucketSize
from kvplug.backends.cpu import check_inputs
from kvplug.backends.device_memory import StepMemory, cache_bytes
from kvplug.backends.gpu import Executor, GpuRunner, WorkQueue
from kvplug.backends.windows import window_pass
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.cuda.memory import DeviceView
from kvplug.errors import KvplugError
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import BLOCK_SIZE, LOGITS, CacheSize, cache_output
from kvplug.model.step import Segment, pack_step, padded
from kvplug.ort.binding import caches_in_place
from kvplug.ort.cuda_session import bind_views, create_cuda_session, gpu_runtime, run_options
from kvplug.ort.session import quiet_options, translate_errors


class CudaModel:
    """A `Model` in a session on the CUDA provider. Its runners take turns, since they share its stream and arena."""

    def __init__(self, folder: Path, file: str = MODEL) -> None:
        self.manifest, first_pass = window_pass(read_manifest(folder), folder / file)
        gpu_runtime()  # before the options, whose remedy for a missing ONNX Runtime is the CPU's
        self.ordinal = 0
        with driver.on_device(self.ordinal):
            self.queue = WorkQueue(self.ordinal)
        options = quiet_options()
        options.enable_mem_pattern = False  # a pattern is allocated in a shape's second run, which is the captured one
        self.session = create_cuda_session(folder / file, options, self.ordinal, self.queue.stream.handle, first_pass)
        self.session.kept_stream = self.queue.stream  # the provider uses it until it is destroyed itself
        check_inputs(self.session, self.manifest, folder / file)
        self.most_tokens = 0  # of any step so far
        self._run_largest_step()

    @property
    def limits(self) -> Limits:
        step_bytes = StepMemory.nbytes(self.manifest.vocab_size, memory_limits(self.manifest, 0).max_batch)
        with driver.on_device(self.ordinal):
            limits = memory_limits(self.manifest, cache_bytes(reserved=step_bytes))
        return limits._replace(device_blocks=limits.max_blocks)

    def runner(self, num_blocks: int, num_slots: int = 1, num_window_blocks: int | None = None) -> "CudaRunner":
        return CudaRunner(self, CacheSize(num_blocks, num_slots, num_window_blocks or num_blocks), BLOCK_SIZE)

    def _run_largest_step(self) -> None:
        """Make the provider's arena take what activations need now, so that the cache is sized from the rest."""
        limits = self.limits
        step = pack_step([Segment([0], 0, [0])], BLOCK_SIZE)
        self.runner(1).run(padded(step, tokens=limits.max_tokens, batch=limits.max_batch, rows=limits.max_batch))


class Binding:
    """An `Executor` for a session."""

    def __init__(self, model: CudaModel, caches: Mapping[str, DeviceView]) -> None:
        self._model = model
        self._binding = model.session.io_binding()
        bind_views(self._binding, model.ordinal, caches, {cache_output(name): cache for name, cache in caches.items()})

    def bind(self, views: Mapping[str, DeviceView]) -> None:
        # Binding copies an input at once if only nodes on the CPU read it, so its upload must be over.
        driver.call("cuStreamSynchronize", self._model.queue.stream.handle)
        inputs = {name: view for name, view in views.items() if name != LOGITS}
        with translate_errors("The model failed"):
            bind_views(self._binding, self._model.ordinal, inputs, {LOGITS: views[LOGITS]})

    def enqueue(self, stream: int) -> None:
        assert stream == self._model.queue.stream.handle, "a session has one stream"
        # Only a run that waits frees the provider's host buffers, so every run waits if it may.
        options = run_options(wait=not driver.call("cuStreamIsCapturing", stream))
        with caches_in_place(), translate_errors("The model failed"):
            self._model.session.run_with_iobinding(self._binding, options)


class CudaRunner(GpuRunner):
    """A `GpuRunner` with an I/O binding for each bucket. Their activations share the provider's arena."""

    def __init__(self, model: CudaModel, size: CacheSize, block_size: int) -> None:
        self.model = model
        limits = model.limits._replace(block_size=block_size)
        with driver.on_device(model.ordinal):
            super().__init__(model.manifest.spec, limits, size, model.queue, pads=True)

    def _new_executor(self, size: BucketSize | None) -> Binding:
        return Binding(self.model, self.states.buffers)

    def _run_model(self, executor: Executor, views: Mapping[str, DeviceView]) -> None:
        self.model.most_tokens = max(self.model.most_tokens, views["input_ids"].shape[0], views[LOGITS].shape[0])
        executor.bind(views)
        executor.enqueue(self._queue.stream.handle)

    def _runtime_state(self) -> int:
        # Gemm adds its bias through a vector of ones, which the provider frees when a step needs a longer one.
        return self.model.most_tokens

    def _capture(self, enqueue: Callable[[int], None]) -> Graph:
        try:
            graph = super()._capture(enqueue)
            # Some of the provider's kernels get their arguments through host buffers, which later runs reuse.
            if graph.uses_host():
                raise KvplugError("One of the model's nodes uses the host's memory while it runs.")
        except KvplugError:
            # Repeating this step changes nothing, but frees those buffers. The session's destructor cannot, safely.
            enqueue(self._queue.stream.handle)
            raise
        return graph
