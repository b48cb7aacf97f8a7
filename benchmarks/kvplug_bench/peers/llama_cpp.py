"""llama.cpp's attention, by either of its two routes. It is not charged for appending to a cache."""

import ctypes
import weakref
from contextlib import ExitStack

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, Array
from kvplug.errors import KvplugError
from kvplug_bench.cpu.step_data import INT8_SCALE, Dense, repeated
from kvplug_bench.harness import Implementation
from kvplug_bench.peers.ggml import Ggml, InitParams

CHUNK = 512  # llama.cpp's micro-batch: a prompt's chunk reads no key of a later one
Q8_VALUES = 32
Q8_BLOCK = np.dtype([("scale", FLOAT16), ("values", INT8, Q8_VALUES)])
TYPES = {FLOAT32: 0, FLOAT16: 1, Q8_BLOCK: 8, BFLOAT16: 30}
TENSORS_IN_A_CHUNK = 16  # at most
POOL_PARAMS_BYTES = 4096  # more than it needs


class Graph:
    """A graph over NumPy's memory, with a pool of threads that lasts as long as it does."""

    def __init__(self, ggml: Ggml, tensors: int, threads: int) -> None:
        self.ggml = ggml
        self.owned = ExitStack()
        self.arrays: list[Array] = []
        weakref.finalize(self, self.owned.close)
        size = tensors * ggml.tensor_overhead() + ggml.graph_overhead_custom(tensors, False)
        self.context = self._own(ggml.init(InitParams(size, None, True)), "free")
        self.graph = ggml.new_graph_custom(self.context, tensors, False)
        params = ctypes.create_string_buffer(POOL_PARAMS_BYTES)
        ggml.threadpool_params_init(params, threads)
        pool = self._own(ggml.threadpool_new(params), "threadpool_free")
        self.backend = self._own(ggml.backend_cpu_init(), "backend_free")
        ggml.backend_cpu_set_n_threads(self.backend, threads)
        ggml.backend_cpu_set_threadpool(self.backend, pool)

    def tensor(self, array: Array) -> int:
        """Return a tensor over an array of four axes, of which the last is dense."""
        ggml = self.ggml
        address = array.ctypes.data
        per_item = Q8_VALUES if array.dtype == Q8_BLOCK else 1
        lead = address % 64  # a buffer starts on a line
        span = sum((extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True))
        span += array.itemsize
        buffer = self._own(ggml.backend_cpu_buffer_from_ptr(address - lead, lead + span), "backend_buffer_free")
        flat = ggml.new_tensor_4d(self.context, TYPES[array.dtype], span // array.itemsize * per_item, 1, 1, 1)
        ggml.backend_tensor_alloc(buffer, flat, address)
        self.arrays.append(array)
        extents = array.shape[-1] * per_item, *array.shape[-2::-1]
        return int(ggml.view_4d(self.context, flat, *extents, *array.strides[-2::-1], 0))

    def allocate(self, outputs: list[int]) -> None:
        """Allocate the graph. Intermediate tensors share their memory, as they do in a model."""
        for output in outputs:
            self.ggml.set_output(output)
            self.ggml.build_forward_expand(self.graph, output)
        allocator = self._own(self.ggml.gallocr_new(self.ggml.backend_cpu_buffer_type()), "gallocr_free")
        if not self.ggml.gallocr_alloc_graph(allocator, self.graph):
            raise MemoryError("llama.cpp could not allocate its graph.")

    def run(self) -> None:
        if status := self.ggml.backend_graph_compute(self.backend, self.graph):
            raise KvplugError(f"llama.cpp's graph failed with status {status}.")

    def read(self, tensor: int, shape: tuple[int, ...]) -> Array:
        return np.ctypeslib.as_array(ctypes.cast(self.ggml.get_data(tensor), ctypes.POINTER(ctypes.c_float)), shape)

    def _own(self, handle: int, free: str) -> int:
        self.owned.callback(getattr(self.ggml, free), handle)
        return handle


def attention(ggml: Ggml, dense: Dense, threads: int, flash: bool, fold_group: bool = False) -> Implementation:
    batch, queries, heads, size = dense.query.shape
    keys, values = (_q8_blocks(cache) if cache.dtype == INT8 else cache for cache in (dense.keys, dense.values))
    values = values if flash else dense.transposed_values
    starts = range(0, queries, CHUNK)
    past = keys.shape[3] - queries
    graph = Graph(ggml, TENSORS_IN_A_CHUNK * len(keys) * len(starts), threads)
    context = graph.context
    scale = size**-0.5

    def attend(layer: int, start: int) -> int:
        end = past + min(start + CHUNK, queries)
        rows = dense.query[:, start : start + CHUNK].swapaxes(1, 2)
        query = graph.tensor(rows.reshape(batch, keys.shape[2], -1, size) if fold_group else rows)
        key = graph.tensor(keys[layer, :, :, :end])
        mask = graph.tensor(_causal_mask(past + start, end, flash)) if queries > 1 else None
        if flash:
            value = graph.tensor(values[layer, :, :, :end])
            return int(ggml.flash_attn_ext(context, query, key, value, mask, scale, 0, 0))
        weights = ggml.soft_max_ext(context, ggml.mul_mat(context, key, query), mask, scale, 0)
        by_head = ggml.mul_mat(context, graph.tensor(values[layer, ..., :end]), weights)
        return int(by_head if fold_group else ggml.cont(context, ggml.permute(context, by_head, 0, 2, 1, 3)))

    outputs = [attend(layer, start) for layer in range(len(keys)) for start in starts]
    graph.allocate(outputs)

    def output() -> Array:
        shapes = [(batch, min(CHUNK, queries - start), heads, dense.values.shape[-1]) for start in starts]
        return np.concatenate(list(map(graph.read, outputs[-len(starts) :], shapes)), axis=1)

    return Implementation(graph.run, output, len(keys))


def _causal_mask(first: int, end: int, flash: bool) -> Array:
    mask = np.where(np.arange(end) > np.arange(first, end)[:, None], -np.inf, 0)
    return mask.astype(FLOAT16 if flash else FLOAT32)[None, None]


def _q8_blocks(cache: Array) -> Array:
    """Convert an int8 cache to llama.cpp's q8_0, which has a scale for each 32 values."""
    if cache.shape[-1] % Q8_VALUES:
        raise KvplugError(f"Its 8-bit cache needs a head size that is a multiple of {Q8_VALUES}.")
    blocks = np.empty((*cache.shape[2:-1], cache.shape[-1] // Q8_VALUES), Q8_BLOCK)
    blocks["scale"] = INT8_SCALE
    blocks["values"] = cache[0, 0].reshape(*blocks.shape, Q8_VALUES)
    return repeated(blocks, *cache.shape[:2])
