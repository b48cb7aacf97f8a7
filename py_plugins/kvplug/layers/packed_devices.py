"""The packed-QKV layer's cache on each device, and its two ops: ReshapeAndCache, then XQAAttention."""

import math
import os
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from kvplug.cuda import dlpack, driver
from kvplug.cuda.interop import device_of, stream_handle, stream_to_order, view_of
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import DeviceView, empty, scratch
from kvplug.cuda.plan import WORKSPACE, Plan
from kvplug.cuda.plans import Settings, planned
from kvplug.dtypes import INT32, Array, DType
from kvplug.errors import KvplugError
from kvplug.memory import aligned_zeros, physical_bytes
from kvplug.ops import OPS
from kvplug.ops.checks import check_call, naming, read_attributes
from kvplug.ops.schema import Op, TensorSpec
from kvplug.ort.binding import run_bound
from kvplug.ort.one_op import one_op_session
from kvplug.ort.session import translate_errors

CACHES = ("key_cache", "value_cache")
PACKED = ("query", "key", "value")  # the same buffer is bound to all three


def read_settings(op: Op, **attributes: Any) -> Settings:
    with naming(op):
        return tuple((name, value) for name, value in read_attributes(op, attributes).items() if value is not None)


class Node(NamedTuple):
    op: str
    inputs: dict[str, TensorSpec]
    settings: Settings


class Layer(NamedTuple):
    """A layer's sizes and types, and the attributes of its two ops."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: DType
    cache: DType
    write: Settings
    attend: Settings

    @property
    def width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def cache_shape(self, batch: int, max_len: int) -> tuple[int, ...]:
        return batch, max_len, self.kv_heads, self.head_size

    def nodes(self, batch: int, max_len: int, tokens: int) -> list[Node]:
        """Return the two ops' nodes, for a step with `tokens` tokens over all sequences."""
        specs = {
            **dict.fromkeys(PACKED, TensorSpec(self.dtype, (tokens, self.width))),
            **dict.fromkeys(CACHES, TensorSpec(self.cache, self.cache_shape(batch, max_len))),
            "slot_mapping": TensorSpec(INT32, (tokens,)),
            "block_table": TensorSpec(INT32, (batch, 1)),
            "seq_lens": TensorSpec(INT32, (batch,)),
            "cu_seqlens_q": TensorSpec(INT32, (batch + 1,)),
        }
        return [
            Node(op, {tensor.name: specs[tensor.name] for tensor in OPS[op].inputs if tensor.name in specs}, settings)
            for op, settings in (("ReshapeAndCache", self.write), ("XQAAttention", self.attend))
        ]

    def check(self, batch: int, max_len: int, tokens: int) -> None:
        """Raise if either op would refuse such a step."""
        for node in reversed(self.nodes(batch, max_len, tokens)):
            check_call(OPS[node.op], [*node.inputs.values()], dict(node.settings))


class CpuCache:
    """Holds the cache in host memory, and runs each op in an ONNX Runtime session."""

    def __init__(self, layer: Layer, threads: int | None) -> None:
        self._layer = layer
        self._threads = threads
        self.caches: dict[str, Array] = {}
        self._open_sessions()

    def _open_sessions(self) -> None:
        self._sessions = []
        for node in self._layer.nodes(1, 1, 1):
            inputs = {
                name: TensorSpec(dtype, (None,) * len(shape or ())) for name, (dtype, shape) in node.inputs.items()
            }
            session = one_op_session(node.op, (*inputs.items(),), node.settings, self._threads)
            self._sessions.append((session, [*inputs]))
        self._pid = os.getpid()

    def allocate(self, batch: int, max_len: int) -> None:
        shape = self._layer.cache_shape(batch, max_len)
        if (needed := 2 * math.prod(shape) * self._layer.cache.itemsize) > physical_bytes():
            raise KvplugError(
                f"The cache needs {needed / 2**30:.1f} GiB, but this machine has {physical_bytes() / 2**30:.1f}. "
                "Lower batch or max_len."
            )
        self.caches = {name: aligned_zeros(shape, self._layer.cache) for name in CACHES}

    def stream(self, stream: Any) -> int:
        if stream is not None:
            raise KvplugError("stream is given, but the layer is on the CPU.")
        return 0

    def view(self, name: str, array: Any, stream: int) -> DeviceView:
        """Return a checked view of the caller's array. The view's `owner` is a NumPy array."""
        try:
            if not isinstance(array, np.ndarray):
                if not hasattr(array, "__dlpack__"):
                    raise KvplugError(f"is a {type(array).__name__}, but must be a NumPy array or have __dlpack__.")
                array = dlpack.host_array(array)
            if not array.flags.c_contiguous:
                raise KvplugError(f"has strides {list(array.strides)}, but must be dense and row-major.")
            if array.size and array.ctypes.data % max(array.itemsize, 1):
                raise KvplugError(f"is at {array.ctypes.data:#x}, but must be aligned to {array.itemsize} bytes.")
        except KvplugError as error:
            raise KvplugError(f"{name} {error}") from error.__cause__
        return DeviceView(array.ctypes.data, array.dtype, array.shape, np.asarray(array), array.flags.writeable)

    def run(self, qkv: DeviceView, out: DeviceView, indices: Mapping[str, Array], stream: int) -> None:
        if self._pid != os.getpid():  # a session's threads do not survive a fork
            self._open_sessions()
        arrays = {**dict.fromkeys(PACKED, qkv.owner.reshape(-1, self._layer.width)), **self.caches, **indices}
        written = {f"{name}_out": cache for name, cache in self.caches.items()}
        attended = {"output": out.owner.reshape(-1, self._layer.heads, self._layer.head_size)}
        with translate_errors("The call failed"):
            for (session, names), outputs in zip(self._sessions, (written, attended), strict=True):
                run_bound(session, {name: arrays[name] for name in names}, outputs)


class GpuCache:
    """Holds the cache in device memory, and launches both ops' kernels directly."""

    def __init__(self, layer: Layer, ordinal: str | None) -> None:
        self._layer = layer
        self._ordinal = int(ordinal or driver.default_device())
        if self._ordinal >= (count := driver.call("cuDeviceGetCount")):
            raise KvplugError(f"device is cuda:{self._ordinal}, but there are {count} GPUs.")
        self.caches: dict[str, DeviceView] = {}
        # The last step's plan, which the next decode step can reuse.
        self._prepared: tuple[object, PreparedPlan] | None = None

    def allocate(self, batch: int, max_len: int) -> None:
        self._plan(batch, max_len, batch)  # raises if the kernels cannot take these sizes
        with driver.on_device(self._ordinal):
            self.caches = {name: empty(self._layer.cache_shape(batch, max_len), self._layer.cache) for name in CACHES}

    def stream(self, stream: Any) -> int:
        handle = stream_handle(stream)
        with driver.on_device(self._ordinal):
            if stream_to_order(handle) is None:
                raise KvplugError(
                    "The layer keeps its fill on the host, so it cannot be captured in a graph. kvplug.cuda's "
                    "functions can."
                )
        return handle

    def view(self, name: str, array: Any, stream: int) -> DeviceView:
        with driver.on_device(self._ordinal):
            view = view_of(name, array, stream)
        if view.nbytes and (found := device_of(name, view)) != self._ordinal:
            raise KvplugError(f"{name} is on device {found}, but the layer is on device {self._ordinal}.")
        return view

    def run(self, qkv: DeviceView, out: DeviceView, indices: Mapping[str, Array], stream: int) -> None:
        batch, max_len, *_ = self.caches[CACHES[0]].shape
        plan = self._plan(batch, max_len, len(indices["slot_mapping"]))
        joined = np.concatenate([array.ravel() for array in indices.values()])
        addresses = {
            **dict.fromkeys(PACKED, qkv.address),
            **{name + side: cache.address for name, cache in self.caches.items() for side in ("", "_out")},
            "output": out.address,
        }
        # The workspace and the indices come from a pool, so that all of a model's layers share the memory.
        with (
            driver.on_device(self._ordinal),
            scratch(plan.workspace_bytes + joined.nbytes, self._ordinal, stream) as base,
        ):
            starts = [*accumulate((array.nbytes for array in indices.values()), initial=base + plan.workspace_bytes)]
            addresses |= {WORKSPACE: base, **dict(zip(indices, starts, strict=False))}
            DeviceView(starts[0], INT32, joined.shape).upload(joined, stream)
            key = plan, driver.context_id()
            if not self._prepared or self._prepared[0] != key:
                self._prepared = key, PreparedPlan(plan, [*addresses])
            self._prepared[1].launch([*addresses.values()], stream)

    def _plan(self, batch: int, max_len: int, tokens: int) -> Plan:
        """Return one plan for both ops, so that whatever attention refuses is refused before the cache is written."""
        device = driver.device_facts(self._ordinal)
        write, attend = (
            planned(node.op, (*node.inputs.values(),), node.settings, device)[1]
            for node in self._layer.nodes(batch, max_len, tokens)
        )
        return Plan(write.launches + attend.launches, attend.workspace_bytes, {**write.alignments, **attend.alignments})
