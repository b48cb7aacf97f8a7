"""The `trt` back end: the TensorRT engine of a model folder, over caches that stay on the device."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from kvplug.backends.base import Limits, allocate_caches
from kvplug.backends.device_memory import StepMemory, free_bytes, move_rows
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph, Stream
from kvplug.cuda.launch import cache_copies
from kvplug.cuda.memory import DeviceView, empty
from kvplug.cuda.run import checking_asked
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.folder import read_manifest
from kvplug.model.spec import LOGITS, Step, cache_output
from kvplug.model.step import checked_step, padded, step_sizes
from kvplug.trt.engine import Context, Engine
from kvplug.trt.library import tensorrt
from kvplug.trt.metadata import ENGINE, read_metadata
from kvplug.trt.profiles import DECODE, PREFILL, TREE_WORDS, EngineSizes


class TrtModel:
    """A `Model` in the engine that `kvplug build` made."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        path = folder / ENGINE
        tensorrt()
        driver.bindings()
        if not path.is_file():
            raise KvplugError(f"{folder} has no {ENGINE}. Make it with: kvplug build {folder}")
        self.engine = Engine(path.read_bytes(), str(path))
        metadata = read_metadata(self.engine.name, folder)
        self.sizes = metadata.sizes
        self.has_plugins = metadata.plugins

    @property
    def limits(self) -> Limits:
        sizes = self.sizes
        block_bytes = self.manifest.spec.bytes_per_token * sizes.block_size * (1 if self.has_plugins else 2)
        with driver.on_device(self.engine.ordinal):
            affordable = max(free_bytes() - self.engine.native.device_memory_size_v2, 0) // block_bytes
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
        )

    def runner(self, num_blocks: int) -> "TrtRunner":
        _check_limit("A pool", num_blocks, "blocks", self.sizes.num_blocks, "--num-blocks")
        with driver.on_device(self.engine.ordinal):
            return TrtRunner(self, num_blocks)


class Bucket:
    """The execution context and inputs for steps of one padded size. Its CUDA graph points into both."""

    def __init__(self, context: Context, vocab_size: int) -> None:
        self.context = context
        self.memory = StepMemory(vocab_size)
        self.graph: Graph | None = None


class TrtRunner:
    """A `ModelRunner` that pads decode steps to a power of two, and replays a CUDA graph for each such size."""

    def __init__(self, model: TrtModel, num_blocks: int) -> None:
        self.model = model
        self.num_blocks = num_blocks
        self.block_size = model.sizes.block_size
        self.caches = self._written = allocate_caches(model.manifest.spec, num_blocks, self.block_size, empty)
        if not model.has_plugins:
            # Standard layers may not write where they read, so two sets of caches take turns.
            self._written = allocate_caches(model.manifest.spec, num_blocks, self.block_size, empty)
        self._table_width = min(model.sizes.table_width, num_blocks)
        self._activations = model.engine.activations()
        self._stream = Stream()
        self._captures = True
        self._buckets: dict[int | None, Bucket] = {}  # by padded decode size; None takes every other step

    def run(self, step: Step) -> Array:
        step = checked_step(step, self.model.manifest.spec, self.num_blocks, self.block_size)
        _check_fits(step, self.model.sizes)
        rows = len(step.logit_rows)
        step = step._replace(block_table=step.block_table[:, : self.model.sizes.table_width])
        size = self._bucket_size(step)
        if size:
            step = padded(step, tokens=size, batch=size, table_width=self._table_width, rows=size)
        with driver.on_device(self.model.engine.ordinal):
            logits = self._enqueue(step, size)
            return logits.part(0, (rows, logits.shape[1])).download(self._stream.handle)

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        with driver.on_device(self.model.engine.ordinal):
            move_rows(self.caches, moves, self._stream.handle)

    def _bucket_size(self, step: Step) -> int | None:
        """Return the batch size to pad a decode step to, or None for a step that runs as it is."""
        sizes = step_sizes(step)
        is_decode = max(sizes["tokens"], sizes["rows"]) <= sizes["batch"] and sizes.get("words", 1) == 1
        if self.model.has_plugins and is_decode and sizes["table_width"] <= self._table_width:
            return min(1 << (sizes["batch"] - 1).bit_length(), self.model.sizes.max_batch)
        return None

    def _enqueue(self, step: Step, size: int | None) -> DeviceView:
        stream = self._stream.handle
        if size not in self._buckets:
            context = Context(self.model.engine, DECODE if size else PREFILL, self._activations, stream)
            self._buckets[size] = Bucket(context, self.model.manifest.vocab_size)
        bucket = self._buckets[size]
        views = bucket.memory.upload(step, stream)
        if bucket.graph:
            bucket.graph.launch(stream)
            return views[LOGITS]

        copies = cache_copies()
        bucket.context.bind(views | self.caches | {cache_output(name): view for name, view in self._written.items()})
        bucket.context.enqueue(stream)
        self.caches, self._written = self._written, self.caches
        if cache_copies() != copies:
            raise KvplugError(
                "The engine copies a whole cache on every step. Each cache must go from the graph's input straight to "
                "ReshapeAndCache, and from there to the graph's output. If it does, try `kvplug build --alias-caches`, "
                "and see that TensorRT does not warn of inserting copies."
            )
        # Only now, for TensorRT does work in a context's first run that a capture does not allow.
        if size and self._captures and not checking_asked():
            try:
                bucket.graph = Graph(bucket.context.enqueue)
            except KvplugError as error:
                self._captures = False
                warnings.warn(
                    f"Decode steps cannot be captured as CUDA graphs, and will be slower. {error}", stacklevel=1
                )
        return views[LOGITS]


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
