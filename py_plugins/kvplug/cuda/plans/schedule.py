"""The work queues of attention: their space in the workspace, and the launch of schedule.cu, which fills them."""

import math
from ctypes import Structure, c_float, c_int32
from itertools import accumulate
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import WORKSPACE, Kernel, Launch, Pointer, ceil_div, round_up
from kvplug.cuda.plans.attributes import check_count
from kvplug.cuda.plans.tiling import TILE_ROWS, choose_tiling
from kvplug.cuda.plans.variant import Tiling, Variant
from kvplug.ops.schema import INT32_MAX, Call

# Less than int32 holds, so that a position some tiles past the end still fits.
MAX_LENGTH = 2**31 - 2**12
# A sequence with more rows than this is a prefill.
MAX_SHORT_ROWS = 64
WORK_ITEM_BYTES = 32
THREADS = 256


class Step(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("tokens", "batch", "kv_heads", "group")),
        *((name, c_int32) for name in ("table_width", "num_blocks", "block_size", "causal", "window", "tree_words")),
    ]


class QueueRule(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("min_rows", "max_rows", "tile_rows", "tile_keys", "first_wave")),
        *((name, c_int32) for name in ("wave", "split_budget", "min_keys")),
        *((name, c_float) for name in ("key_cost", "split_cost", "partial_cost", "min_slack")),
        ("sorts", c_int32),
    ]


class ScheduleConstants(Structure):
    _fields_ = [("step", Step), ("max_length", c_int32), ("packed_keys", c_int32), ("rules", QueueRule * 2)]


class Queue(NamedTuple):
    """The space that one tiling's queue needs, in work items. Each item runs once for each KV head."""

    tiling: Tiling
    wave: int  # the items that fill the card once
    split_budget: int  # the items that split-K may make
    capacity: int

    @property
    def first_wave(self) -> int:
        return min(self.wave + 1, self.capacity)


class Schedule(NamedTuple):
    launch: Launch
    queues: list[Queue]
    # For each queue's kernel: its items, its counters, and the partial sums and outputs.
    pointers: list[tuple[Pointer, ...]]
    workspace_bytes: int


def kernel(device: Device) -> Kernel:
    return Kernel.of("attention/schedule.cu", device.architecture)


def step_of(call: Call) -> Step:
    sizes = {"kv_heads": 1} | call.known_sizes
    check_count("num_heads", sizes["num_heads"], 2**16)
    check_count("batch", sizes["batch"], 2**30)
    check_count("tokens times num_heads", sizes["tokens"] * sizes["num_heads"], 2**30)
    check_count("num_blocks times block_size", sizes["num_blocks"] * sizes["block_size"])
    return Step(
        **{name: sizes[name] for name in ("tokens", "batch", "kv_heads", "table_width", "num_blocks", "block_size")},
        group=sizes["num_heads"] // sizes["kv_heads"],
        causal=call.attributes["causal"],
        window=call.attributes["window"],
        tree_words=sizes.get("words", 0),
    )


def plan_schedule(variant: Variant, step: Step, packed_keys: int, device: Device) -> Schedule:
    def queue_for(rows: int) -> Queue:
        return _queue(step, choose_tiling(variant, min(rows, step.tokens * step.group), device), device)

    queues = list(dict.fromkeys(map(queue_for, _expected_rows(step))))
    # With space for every tiling, a workspace for the largest shapes serves all smaller ones.
    items, counters, partials, workspace_bytes = _lay_out(
        [*map(queue_for, TILE_ROWS)], step.kv_heads, variant.value_size
    )
    bounds = (0, MAX_SHORT_ROWS, INT32_MAX) if len(queues) == 2 else (0, INT32_MAX)
    rules = tuple(_rule(variant, step, queue, bounds[i] + 1, bounds[i + 1]) for i, queue in enumerate(queues))
    launch = Launch(
        kernel(device),
        grid=(len(queues), 1),
        threads=THREADS,
        pointers=(*map(Pointer, ("seq_lens", "cu_seqlens_q", "cu_seqlens_k", "cache_offsets")), *items, *counters),
        constants=bytes(ScheduleConstants(step, _max_length(step), packed_keys, rules)),
    )
    return Schedule(launch, queues, [(items[i], counters[i], *partials) for i in range(len(queues))], workspace_bytes)


def _max_length(step: Step) -> int:
    return int(min(step.table_width * step.block_size, MAX_LENGTH))


def _expected_rows(step: Step) -> list[int]:
    """Return the query rows to expect of a sequence in each queue: short sequences first, then prefills.

    A step with one token for each sequence is taken for decode, which must not pay for a second launch. A prefill in
    such a step is still computed correctly, but in short tiles.
    """
    if step.tokens == step.batch:
        return [step.group]
    rows = step.tokens * step.group
    if step.batch <= 1:
        return [rows]
    mean_rows = ceil_div(step.tokens, step.batch) * step.group
    short = mean_rows if mean_rows <= MAX_SHORT_ROWS else step.group
    return [short, rows] if rows > MAX_SHORT_ROWS else [short]


def _queue(step: Step, tiling: Tiling, device: Device) -> Queue:
    # Each sequence that has tokens, and the padding, can leave most of a tile empty.
    max_empty_rows = tiling.rows - math.gcd(step.group, tiling.rows)
    row_tiles = (step.tokens * step.group + min(step.batch + 1, step.tokens) * max_empty_rows) // tiling.rows
    wave = max(device.multiprocessors * tiling.resident_blocks // step.kv_heads, 1)
    # A ragged step ends in several waves of small items. Tall tiles get fewer, as their partial results are large.
    waves = min(8, 256 // tiling.rows)
    split_budget = min(waves * wave, row_tiles * ceil_div(_max_length(step), tiling.keys))
    check_count("the number of tiles", (row_tiles + split_budget) * step.kv_heads)
    return Queue(tiling, wave, split_budget, capacity=row_tiles + split_budget)


def _rule(variant: Variant, step: Step, queue: Queue, min_rows: int, max_rows: int) -> QueueRule:
    tiling = queue.tiling
    is_prefill = tiling.rows > MAX_SHORT_ROWS and not variant.is_latent
    return QueueRule(
        min_rows,
        max_rows,
        tiling.rows,
        tiling.keys,
        first_wave=queue.first_wave,
        wave=queue.wave,
        split_budget=queue.split_budget,
        # With fewer, queries and partial results would add more than a twentieth to what a decode reads.
        min_keys=int(tiling.split_cost * (256 if variant.uses_tensor_cores and not variant.is_latent else 16)),
        # Many blocks share the merge of MLADecode's splits, so it hardly limits their number.
        key_cost=(tiling.rows if variant.is_latent else tiling.key_cost) / tiling.split_cost,
        split_cost=tiling.split_cost,
        partial_cost=tiling.rows / 16 * tiling.split_cost,
        # A causal prefill's tiles shrink by themselves, and their partial results are large.
        min_slack=4096 / tiling.keys * tiling.split_cost if is_prefill else 1,
        # The tiles of a single sequence are already in order.
        sorts=max_rows > MAX_SHORT_ROWS and 1 < step.batch < step.tokens,
    )


def _lay_out(
    queues: list[Queue], kv_heads: int, value_size: int
) -> tuple[list[Pointer], list[Pointer], list[Pointer], int]:
    """Lay out the workspace. Return the two queues' items, their counters, the partial results, and the size.

    The queues' kernels run one after the other, so they share the partial sums and outputs.
    """
    items = max(queue.capacity for queue in queues) * WORK_ITEM_BYTES
    counters = 4 * (2 + max(queue.split_budget for queue in queues) * kv_heads)
    rows = max(queue.split_budget * queue.tiling.rows for queue in queues) * kv_heads
    sizes = (items, items, counters, counters, rows * 8, rows * value_size * 4)
    *starts, end = accumulate((round_up(size, 256) for size in sizes), initial=0)
    parts = [Pointer(WORKSPACE, start) for start in starts]
    return parts[:2], parts[2:4], parts[4:], end
