"""What the two GPU back ends share: a step's upload, its CUDA graph, its sampling and its download."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, starmap
from typing import Protocol

import numpy as np

from kvplug.backends.base import Limits
from kvplug.backends.buckets import BucketSize, bucket_size, max_bucket_tokens, table_width_for
from kvplug.backends.device_memory import SAMPLES, SETTINGS, StepMemory, copy_blocks, move_rows
from kvplug.backends.device_sampler import DeviceSampler, has_sampling_kernel, pack_settings
from kvplug.backends.states import Moves, States
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph, Stream
from kvplug.cuda.memory import DeviceView, empty
from kvplug.cuda.run import checking_asked
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.sampling import RowResult, RowSettings, Sample, StepResults
from kvplug.model.spec import LOGITS, CacheSize, ModelSpec, Step
from kvplug.model.step import check_row_count, checked_step


class Executor(Protocol):
    """What runs a model on the arrays that it is bound to: an execution context, or a session's I/O binding."""

    def bind(self, views: Mapping[str, DeviceView]) -> None: ...

    def enqueue(self, stream: int) -> None:
        """Queue the model's work. The stream may be one that is being captured."""


@dataclass
class WorkQueue:
    """A stream on a GPU, and the lock that a step holds while it uses the stream."""

    ordinal: int
    stream: Stream = field(default_factory=Stream)
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Bucket:
    """The executor for steps of one padded size, and the graph of its work and the sampling."""

    executor: Executor
    graph: Graph | None = None


class GpuRunner(ABC):
    """A `ModelRunner` that samples on the device, pads small steps, and replays a CUDA graph for each padded size.

    All its buckets share one `StepMemory`. They are captured again when anything that their graphs point to moves.
    """

    def __init__(self, spec: ModelSpec, limits: Limits, size: CacheSize, queue: WorkQueue, pads: bool) -> None:
        """Allocate the caches in the current context. `limits` gives the block size and the largest bucket."""
        self.block_size = limits.block_size
        self.states = States(spec, size, self.block_size, empty)
        self._spec = spec
        self._limits = limits
        self._queue = queue
        self._pads = pads
        self._captures = True
        self._samples = has_sampling_kernel(queue.ordinal)
        self._memory = StepMemory(spec.vocab_size, max_bucket_tokens(limits) if pads else 1)
        self._table_width = 0  # of every bucket. It only grows.
        self._buckets: dict[BucketSize | None, Bucket] = {}  # None takes the steps that are not padded
        self._captured_under: Hashable = None

    @property
    def size(self) -> CacheSize:
        return self.states.size

    @property
    def caches(self) -> dict[str, DeviceView]:
        return self.states.caches

    def run(self, step: Step) -> Array:
        step = self._checked(step)
        with self._queue.lock, driver.on_device(self._queue.ordinal):
            self._enqueue(step, [])
            return self._memory.download_logits(0, len(step.logit_rows), self._queue.stream.handle)

    def sample(self, step: Step, rows: Iterable[RowSettings]) -> StepResults:
        if not self._samples:
            return self.run(step)
        step = self._checked(step)
        rows = list(rows)
        check_row_count(step, len(rows))
        stream = self._queue.stream.handle
        with self._queue.lock, driver.on_device(self._queue.ordinal):
            self._enqueue(step, rows)
            samples = self._memory.download_samples(len(rows), stream).tolist()
            results: list[RowResult] = []
            for needs_logits, run in groupby(row.needs_logits for row in rows):
                first = len(results)
                count = len(list(run))
                if needs_logits:
                    results.extend(self._memory.download_logits(first, count, stream))
                else:
                    results.extend(starmap(Sample, samples[first : first + count]))
            return results

    def move_rows(self, moves: Moves) -> None:
        stream = self._queue.stream.handle
        with self._queue.lock, driver.on_device(self._queue.ordinal):
            for cache in self._spec.states:
                move_rows(self.states.buffers[cache.name], moves.get(cache.counted_by, ()), stream)
            driver.call("cuStreamSynchronize", stream)

    def resize(self, size: CacheSize, moves: Moves) -> None:
        with self._queue.lock, driver.on_device(self._queue.ordinal):
            self._buckets = {}  # their executors and graphs point to the old buffers
            self.states.resize(size, moves, partial(copy_blocks, stream=self._queue.stream.handle))

    @abstractmethod
    def _new_executor(self, size: BucketSize | None) -> Executor:
        """Return an executor for the steps of a bucket, or for any step."""

    @abstractmethod
    def _run_model(self, executor: Executor, views: Mapping[str, DeviceView]) -> None:
        """Bind a step's inputs and logits and the caches, and queue the model's work."""

    def _checked(self, step: Step) -> Step:
        return checked_step(step, self._spec, self.size, self.block_size)

    def _capture(self, enqueue: Callable[[int], None]) -> Graph:
        return Graph(enqueue, self._queue.stream)

    def _runtime_state(self) -> Hashable:
        """Return something that changes whenever the runtime may have moved memory that a graph uses."""
        return None

    def _enqueue(self, unpadded: Step, rows: Sequence[RowSettings]) -> None:
        stream = self._queue.stream.handle
        size = self._bucket_size(unpadded)
        step = size.pad(unpadded) if size else unpadded
        count = len(step.logit_rows)
        views = self._memory.upload(step.inputs() | {SETTINGS: pack_settings(rows, count)}, count, stream)
        bucket = self._bucket(size)
        if bucket.graph:
            bucket.graph.launch(stream)
            return
        captures = size and self._captures and not checking_asked()
        if captures and step.state_slot_mapping is not None and (step.state_slot_mapping >= 0).any():
            # A capture may have to run its step twice, so it gets one that leaves the recurrent states as they are.
            self._enqueue(unpadded._replace(state_slot_mapping=np.full_like(unpadded.input_ids, -1, np.int32)), rows)
            self._enqueue(unpadded, rows)
            return

        sampler_views = (views[LOGITS], views.pop(SETTINGS), views.pop(SAMPLES))
        samplers = [DeviceSampler(*sampler_views, self._queue.ordinal).enqueue] if self._samples else []
        self._run_model(bucket.executor, views)
        _enqueue_all(samplers, stream)
        # Only now, for a runtime does work in its first run at a size that a capture does not allow.
        if captures:
            try:
                # The graph must not hold this runner: in a cycle, its caches would outlive their last use.
                bucket.graph = self._capture(partial(_enqueue_all, [bucket.executor.enqueue, *samplers]))
            except KvplugError as error:
                self._captures = False
                warnings.warn(f"Steps cannot be captured as CUDA graphs, and will be slower. {error}", stacklevel=1)

    def _bucket_size(self, step: Step) -> BucketSize | None:
        if not self._pads:
            return None
        limit = self._limits.blocks_for(self._limits.max_context)
        if self._spec.has_full_caches:
            limit = min(limit, self.size.num_blocks)
        self._table_width = max(self._table_width, table_width_for(step, limit))
        return bucket_size(step, self._limits, self._table_width)

    def _bucket(self, size: BucketSize | None) -> Bucket:
        state = (self._table_width, self._memory.addresses, self._runtime_state())
        if state != self._captured_under:
            self._buckets = {key: bucket for key, bucket in self._buckets.items() if key is None}
            self._captured_under = state
        if size not in self._buckets:
            self._buckets[size] = Bucket(self._new_executor(size))
        return self._buckets[size]


def _enqueue_all(work: Sequence[Callable[[int], None]], stream: int) -> None:
    for enqueue in work:
        enqueue(stream)
