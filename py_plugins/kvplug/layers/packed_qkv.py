"""A stateful attention layer for callers who hold one packed QKV projection."""

import operator
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from kvplug.cuda.memory import DeviceView
from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError, check_number
from kvplug.layers.packed_devices import CpuCache, GpuCache, Layer, read_settings
from kvplug.memory import allocating_cache
from kvplug.model.folder import CACHE_CHOICES, MODEL_TYPES
from kvplug.ops.reshape_and_cache import RESHAPE_AND_CACHE
from kvplug.ops.schema import INT32_MAX
from kvplug.ops.xqa_attention import XQA_ATTENTION


class PackedQKVAttention:
    """Computes causal attention over `[batch, tokens, (heads + 2 * kv_heads) * head_size]`, with its own KV cache.

    A token's row holds its queries, then its keys, then its values, which are read in place. All sequences have
    the same length, `fill`. A call that is refused changes nothing.
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        dtype: Any = "float32",
        device: Any = "cpu",
        kv_cache: Any = None,
        k_scales: float | Sequence[float] = 1.0,
        v_scales: float | Sequence[float] = 1.0,
        scale: float | None = None,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Sequence[float] | None = None,
        threads: int | None = None,
    ) -> None:
        for name, size in {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}.items():
            check_number(name, size, Integral, 1, 2**16)
        if not (place := re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))):
            raise KvplugError(f"device is {device!r}, but must be 'cpu', 'cuda' or such as 'cuda:1'.")
        if threads is not None and place[0] != "cpu":
            raise KvplugError("threads applies only to the CPU.")
        heads, kv_heads, head_size = map(int, (heads, kv_heads, head_size))
        activation = _named_type("dtype", dtype, MODEL_TYPES)
        stored = activation if kv_cache is None else _named_type("kv_cache", kv_cache, CACHE_CHOICES)

        strides = ((heads + 2 * kv_heads) * head_size, head_size, 1)
        scales = {"k_scales": np.atleast_1d(k_scales), "v_scales": np.atleast_1d(v_scales)}
        write = read_settings(
            RESHAPE_AND_CACHE,
            k_strides=strides,
            v_strides=strides,
            k_offset=heads * head_size,
            v_offset=(heads + kv_heads) * head_size,
            **scales,
        )
        attend = read_settings(
            XQA_ATTENTION,
            q_strides=strides,
            num_heads=heads,
            scale=scale,
            window=window,
            softcap=softcap,
            sinks=sinks,
            **scales,
        )
        self._layer = Layer(heads, kv_heads, head_size, activation, stored, write, attend)
        self._layer.check(batch=1, max_len=1, tokens=1)
        self._cache = CpuCache(self._layer, threads) if place[0] == "cpu" else GpuCache(self._layer, place[1])
        self._batch = self._max_len = self._fill = 0

    @property
    def fill(self) -> int:
        """The number of tokens that each sequence has in the cache."""
        return self._fill

    def initialize_kv_cache(self, batch: int, max_len: int) -> None:
        """Allocate the cache. No other method does, and a second call is refused."""
        if self._batch:
            raise KvplugError(
                f"The cache is already allocated, for {self._batch} sequences of {self._max_len} tokens. "
                "Call reset_kv_cache() to start again, or make a new layer for another size."
            )
        check_number("batch", batch, Integral, 1, INT32_MAX)
        check_number("max_len", max_len, Integral, 1, INT32_MAX // int(batch))
        bytes_per_token = 2 * self._layer.kv_heads * self._layer.head_size * self._layer.cache.itemsize
        with allocating_cache(int(batch) * int(max_len), bytes_per_token, "Lower batch or max_len."):
            self._cache.allocate(int(batch), int(max_len))
        self._batch = int(batch)
        self._max_len = int(max_len)

    def prefill(self, qkv: Any, out: Any, *, stream: Any = None) -> None:
        """Append the tokens at the fill, and write their attention to `out`: `[batch, tokens, heads * head_size]`."""
        self._attend(qkv, out, self._fill, stream, needed_tokens=None)

    def decode(self, qkv: Any, out: Any, position: int, *, stream: Any = None) -> None:
        """Attend as `prefill` does, with one token per sequence at `position`. Later cached tokens are dropped."""
        if not 0 <= (start := _integer(position)) <= self._fill:
            raise KvplugError(f"position is {start}, but must be from 0 to the fill, {self._fill}.")
        self._attend(qkv, out, start, stream, needed_tokens=1)

    def reset_kv_cache(self) -> None:
        """Set the fill to 0, and keep the allocation."""
        self._fill = 0

    def rewind_kv_cache(self, position: int) -> bool:
        """Move the fill back to `position`. Return False, and change nothing, if it is not from 0 to the fill."""
        if not 0 <= (fill := _integer(position)) <= self._fill:
            return False
        self._fill = fill
        return True

    def _attend(self, qkv: Any, out: Any, start: int, stream: Any, needed_tokens: int | None) -> None:
        if not self._batch:
            raise KvplugError("There is no cache yet. Call initialize_kv_cache(batch, max_len) first.")
        stream = self._cache.stream(stream)
        qkv_view = self._cache.view("qkv", qkv, stream)
        out_view = self._cache.view("out", out, stream)
        tokens = self._check_buffers(qkv_view, out_view, needed_tokens)
        if start + tokens > self._max_len:
            raise KvplugError(f"{tokens} tokens at position {start} would pass max_len, {self._max_len}.")
        if tokens:
            sequences = np.arange(self._batch, dtype=np.int32)[:, None]
            # Each sequence is one block.
            indices: dict[str, Array] = {
                "slot_mapping": (sequences * self._max_len + np.arange(start, start + tokens, dtype=np.int32)).ravel(),
                "block_table": sequences,
                "seq_lens": np.full(self._batch, start + tokens, np.int32),
                "cu_seqlens_q": np.arange(self._batch + 1, dtype=np.int32) * tokens,
            }
            self._cache.run(qkv_view, out_view, indices, stream)
        self._fill = start + tokens

    def _check_buffers(self, qkv: DeviceView, out: DeviceView, needed: int | None) -> int:
        """Check the buffers' types and shapes, and return the number of tokens per sequence."""
        layer = self._layer
        tokens = qkv.shape[1] if needed is None and len(qkv.shape) == 3 else needed
        if (qkv.dtype, qkv.shape) != (layer.dtype, (self._batch, tokens, layer.width)):
            raise KvplugError(
                f"qkv is {qkv.dtype} {list(qkv.shape)}, but must be {layer.dtype} "
                f"[{self._batch}, {needed or 'tokens'}, {layer.width}]: "
                "[batch, tokens, (heads + 2 * kv_heads) * head_size]."
            )
        flat = (self._batch, tokens, layer.heads * layer.head_size)
        by_head = (self._batch, tokens, layer.heads, layer.head_size)
        if out.dtype != layer.dtype or out.shape not in (flat, by_head):
            raise KvplugError(
                f"out is {out.dtype} {list(out.shape)}, but must be {layer.dtype} {list(flat)} or {list(by_head)}."
            )
        if not out.writable:
            raise KvplugError("out is read-only, but the layer writes to it.")
        if out.overlaps(qkv):
            raise KvplugError("out overlaps qkv, but must have memory of its own.")
        return qkv.shape[1]


def _integer(position: Any) -> int:
    try:
        return operator.index(position)
    except TypeError:
        raise KvplugError(f"position is {position!r}, but must be an integer.") from None


def _named_type(name: str, given: Any, known: Mapping[str, DType]) -> DType:
    """Return the type that is given by its name, or as NumPy's or torch's type."""
    spelled = getattr(given, "__name__", str(given)).removeprefix("torch.")
    if spelled not in known:
        raise KvplugError(f"{name} is {given!r}, but must be one of {', '.join(known)}.")
    return known[spelled]
