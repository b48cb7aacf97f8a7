"""The `trt` back end: the TensorRT engine of a model folder, over caches that stay on the device."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from kvplug.backends.base import Limits
from kvplug.backends.buckets import BucketSize
from kvplug.backends.device_memory import StepMemory, cache_bytes
from kvplug.backends.gpu import Executor, GpuRunner, WorkQueue
from kvplug.backends.states import Moves, States
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty
from kvplug.errors import KvplugError
from kvplug.model.folder import read_manifest
from kvplug.model.spec import CacheSize, Step, cache_output
from kvplug.model.step import step_sizes
from kvplug.trt.cache_guard import updating_in_place
from kvplug.trt.engine import Context, Engine
from kvplug.trt.library import tensorrt
from kvplug.trt.metadata import ENGINE, read_metadata
from kvplug.trt.profiles import DECODE, PREFILL, TREE_WORDS, EngineSizes


class TrtModel:
    """A `Model` in the engine that `kvplug build` made."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        path = folder / ENGINE
        tensorrt()
        driver.bindings()
        if not path.is_file():
            raise KvplugError(f"{folder} has no {ENGINE}. Make it with: kvplug build {folder}")
        self.engine = Engine(path.read_bytes(), str(path))
        metadata = read_metadata(self.engine.name, folder)
        self.manifest = manifest.with_windows(metadata.windows)
        self.sizes = metadata.sizes
        self.has_plugins = metadata.plugins

    @property
    def limits(self) -> Limits:
        sizes = self.sizes
        step_bytes = StepMemory.nbytes(self.manifest.vocab_size, sizes.max_rows)
        with driver.on_device(self.engine.ordinal):
            nbytes = cache_bytes(reserved=self.engine.native.device_memory_size_v2 + step_bytes)
        affordable, slots = self.manifest.spec.divide_memory(nbytes // (1 if self.has_plugins else 2), sizes.block_size)
        return Limits(
            sizes.max_context,
            max_blocks=min(sizes.num_blocks, affordable),
            usual_blocks=min(sizes.num_blocks, affordable // 2),
            remedy="That is all that the card's free memory can hold. Lower max_new_tokens, or shorten the prompt.",
            block_size=sizes.block_size,
            max_batch=sizes.max_batch,
            max_tokens=sizes.max_tokens,
            max_rows=sizes.max_rows,
            long_rope_after=self.manifest.long_rope_after,
            device_blocks=affordable,
            max_slots=min(sizes.num_slots, slots),
            pool_blocks=sizes.num_blocks,
        )

    def runner(self, num_blocks: int, num_slots: int = 1, num_window_blocks: int | None = None) -> "TrtRunner":
        size = CacheSize(num_blocks, num_slots, num_window_blocks or num_blocks)
        _check_size(size, self)
        with driver.on_device(self.engine.ordinal):
            return TrtRunner(self, size)


class TrtRunner(GpuRunner):
    """A `GpuRunner` with an execution context for each bucket. The contexts share their activations' memory."""

    def __init__(self, model: TrtModel, size: CacheSize) -> None:
        super().__init__(model.manifest.spec, model.limits, size, WorkQueue(model.engine.ordinal), model.has_plugins)
        self.model = model
        self._written = self._outputs()
        self._activations = model.engine.activations()

    def resize(self, size: CacheSize, moves: Moves) -> None:
        _check_size(size, self.model)
        del self._written
        super().resize(size, moves)
        with driver.on_device(self.model.engine.ordinal):
            self._written = self._outputs()

    def _outputs(self) -> States[DeviceView]:
        # Standard layers may not write where they read, so without plugins two sets of caches take turns.
        return self.states if self.model.has_plugins else States(self._spec, self.size, self.block_size, empty)

    def _checked(self, step: Step) -> Step:
        step = super()._checked(step)
        _check_fits(step, self.model.sizes)
        width = self.model.sizes.table_width
        if step.window_block_table is not None:
            step = step._replace(window_block_table=step.window_block_table[:, :width])
        return step._replace(block_table=step.block_table[:, :width])

    def _new_executor(self, size: BucketSize | None) -> Context:
        engine = self.model.engine
        is_small = size and engine.profiles[DECODE]["input_ids"].holds((size.tokens,))
        return Context(engine, DECODE if is_small else PREFILL, self._activations, self._queue.stream.handle)

    def _run_model(self, executor: Executor, views: Mapping[str, DeviceView]) -> None:
        outputs = {cache_output(name): view for name, view in self._written.buffers.items()}
        executor.bind({**views, **self.states.buffers, **outputs})
        with updating_in_place(self.states.buffers.values()) if self.model.has_plugins else nullcontext():
            executor.enqueue(self._queue.stream.handle)
        self.states, self._written = self._written, self.states


def _check_size(size: CacheSize, model: TrtModel) -> None:
    engine = model.sizes
    _check_limit("A pool", max(size.num_blocks, size.num_window_blocks), "blocks", engine.num_blocks, "--num-blocks")
    if model.manifest.pools:
        _check_limit("A pool", size.num_slots, "state slots", engine.num_slots, "--max-batch")


def _check_fits(step: Step, engine: EngineSizes) -> None:
    sizes = step_sizes(step)
    _check_limit("A step", sizes["tokens"], "tokens", engine.max_tokens, "--max-tokens")
    _check_limit("A step", sizes["batch"], "sequences", engine.max_batch, "--max-batch")
    _check_limit("A step", sizes["rows"], "rows of logits", engine.max_rows, "--max-batch")
    _check_limit("A sequence", step.seq_lens.max(), "tokens", engine.max_context, "--max-context")
    if (words := sizes.get("words", 1)) > TREE_WORDS:
        raise KvplugError(f"tree_mask has {words} words, but an engine takes {TREE_WORDS}: {32 * TREE_WORDS} drafts.")


def _check_limit(what: str, count: int, things: str, limit: int, flag: str) -> None:
    if count > limit:
        raise KvplugError(f"{what} has {count} {things}, but the engine takes {limit}. Build it with a larger {flag}.")
