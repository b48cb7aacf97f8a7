"""An exported model's engine, run step by step over caches that stay on the device."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from kvplug.backends.base import Limits
from kvplug.backends.device_memory import StepMemory, device_caches, free_bytes, move_rows
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph, Stream
from kvplug.cuda.launch import cache_copies
from kvplug.cuda.memory import DeviceView
from kvplug.cuda.run import checking_asked
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.folder import cache_output, read_manifest
from kvplug.model.step import Step, checked_step, padded
from kvplug.trt.engine import Context, Engine
from kvplug.trt.library import tensorrt
from kvplug.trt.metadata import ENGINE, read_metadata
from kvplug.trt.profiles import DECODE, PREFILL, TREE_WORDS


class TrtModel:
    def __init__(self, folder: Path) -> None:
        self.manifest, path = read_manifest(folder), folder / ENGINE
        tensorrt()
        driver.bindings()
        if not path.is_file():
            raise KvplugError(f"{folder} has no {ENGINE}. Make it with: kvplug build {folder}")
        self.engine = Engine(path.read_bytes(), str(path))
        stamp = read_metadata(self.engine.name, folder)
        self.sizes, self.has_plugins = stamp.sizes, stamp.plugins

    @property
    def limits(self) -> Limits:
        sizes = self.sizes
        block_bytes = self.manifest.cache_bytes_per_token * sizes.block_size * (1 if self.has_plugins else 2)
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


class Lane:
    """A context with inputs of its own. A captured graph needs one to itself, since it points into both."""

    def __init__(self, context: Context, vocab_size: int) -> None:
        self.context, self.memory = context, StepMemory(vocab_size)
        self.graph: Graph | None = None


class TrtRunner:
    def __init__(self, model: TrtModel, num_blocks: int) -> None:
        self.model, self.num_blocks, self.block_size = model, num_blocks, model.sizes.block_size
        self.caches = self._written = device_caches(model.manifest, num_blocks, self.block_size)
        if not model.has_plugins:
            # Standard layers may not write where they read, so two sets of caches take turns.
            self._written = device_caches(model.manifest, num_blocks, self.block_size)
        self._table_width = min(model.sizes.table_width, num_blocks)
        self._activations, self._stream = model.engine.activations(), Stream()
        self._captures = True
        self._lanes: dict[int | None, Lane] = {}  # by padded decode size; None takes every other step

    def run(self, step: Step) -> Array:
        step = checked_step(step, self.model.manifest, self.num_blocks, self.block_size)
        sizes, tokens, batch, rows = self.model.sizes, len(step.input_ids), len(step.seq_lens), len(step.logit_rows)
        _check_limit("A step", tokens, "tokens", sizes.max_tokens, "--max-tokens")
        _check_limit("A step", batch, "sequences", sizes.max_batch, "--max-batch")
        _check_limit("A step", rows, "rows of logits", sizes.max_rows, "--max-batch")
        _check_limit("A sequence", step.seq_lens.max(), "tokens", sizes.max_context, "--max-context")
        words = 1 if step.tree_mask is None else step.tree_mask.shape[1]
        if words > TREE_WORDS:
            raise KvplugError(
                f"tree_mask has {words} words, but an engine takes {TREE_WORDS}: {32 * TREE_WORDS} drafts."
            )
        step, size = step._replace(block_table=step.block_table[:, : sizes.table_width]), None
        is_small = max(tokens, rows) <= batch and words == 1 and step.block_table.shape[1] <= self._table_width
        if self.model.has_plugins and is_small:
            size = min(1 << (batch - 1).bit_length(), sizes.max_batch)
            step = padded(step, tokens=size, batch=size, table_width=self._table_width, rows=size)
        with driver.on_device(self.model.engine.ordinal):
            logits = self._enqueue(step, size)
            return logits.part(0, (rows, logits.shape[1])).download(self._stream.handle)

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        with driver.on_device(self.model.engine.ordinal):
            move_rows(self.caches, moves, self._stream.handle)

    def _enqueue(self, step: Step, size: int | None) -> DeviceView:
        stream = self._stream.handle
        if size not in self._lanes:
            context = Context(self.model.engine, DECODE if size else PREFILL, self._activations, stream)
            self._lanes[size] = Lane(context, self.model.manifest.vocab_size)
        lane = self._lanes[size]
        views = lane.memory.upload(step, stream)
        if lane.graph:
            lane.graph.launch(stream)
            return views["logits"]

        copies = cache_copies()
        lane.context.bind(views | self.caches | {cache_output(name): view for name, view in self._written.items()})
        lane.context.enqueue(stream)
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
                lane.graph = Graph(lane.context.enqueue)
            except KvplugError as error:
                self._captures = False
                warnings.warn(
                    f"Decode steps cannot be captured as CUDA graphs, and will be slower. {error}", stacklevel=1
                )
        return views["logits"]


def _check_limit(what: str, count: int, things: str, limit: int, flag: str) -> None:
    if count > limit:
        raise KvplugError(f"{what} has {count} {things}, but the engine takes {limit}. Build it with a larger {flag}.")
