"""The work queues of attention: the space that they need, and the launch of schedule.cu, which fills them."""

import math
from collections.abc import Mapping, Sequence
from ctypes import Structure, c_float, c_int32
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Launch, Pointer, ceil_div
from kvplug.cuda.plans.attributes import check_count
from kvplug.cuda.plans.tiling import TILE_ROWS, choose_tiling
from kvplug.cuda.plans.variant import Tiling, Variant
from kvplug.ops.schema import INT32_MAX, Call

# Less than int32 holds, so that a position some tiles past the end still fits.
MAX_LENGTH = 2**31 - 2**12
# A sequence with more rows than this is a prefill.
MAX_SHORT_ROWS = 64
# One block would take longer to merge the splits of a tile with this many rows than another launch does.
TALL_ROWS = 64
WORK_ITEM_BYTES = 32
COUNTER_BYTES = 12  # before the semaphores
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
        *((name, c_int32) for name in ("sorts", "semaphores")),
    ]


class ScheduleConstants(Structure):
    _fields_ = [("step", Step), ("max_length", c_int32), ("packed_keys", c_int32), ("rules", QueueRule * 2)]


class Queue(NamedTuple):
    """The space that one tiling's queue needs, in work items. Each item runs once for each KV head."""

    tiling: Tiling
    wave: int  # the items that fill the card once
    split_budget: int  # the items that split-K may make
    capacity: int
    merges_later: bool

    @property
    def first_wave(self) -> int:
        return min(self.wave + 1, self.capacity)

    @property
    def semaphores(self) -> int:
        return 0 if self.merges_later else self.split_budget


class Lengths(NamedTuple):
    """The tensors from which a schedule is made. MLAPrefill has the last two, and no `seq_lens`."""

    seq_lens: Pointer = Pointer("seq_lens")
    cu_seqlens_q: Pointer = Pointer("cu_seqlens_q")
    cu_seqlens_k: Pointer = Pointer("cu_seqlens_k")
    cache_offsets: Pointer = Pointer("cache_offsets")


class Space(NamedTuple):
    """The bytes that any queue can need. The queues' kernels run one after the other, so they share the partials."""

    items: int
    counters: int
    partials: tuple[int, int]  # the splits' sums, and their outputs


def kernel(device: Device) -> Kernel:
    return Kernel.of("attention/schedule.cu", device.architecture)


def step_of(call: Call) -> Step:
    return checked_step({"kv_heads": 1} | call.known_sizes, call.attributes["causal"], call.attributes["window"])


def checked_step(sizes: Mapping[str, int], causal: int, window: int) -> Step:
    check_count("num_heads", sizes["num_heads"], 2**16)
    check_count("batch", sizes["batch"], 2**30)
    check_count("tokens times num_heads", sizes["tokens"] * sizes["num_heads"], 2**30)
    check_count("num_blocks times block_size", sizes["num_blocks"] * sizes["block_size"])
    return Step(
        **{name: sizes[name] for name in ("tokens", "batch", "kv_heads", "table_width", "num_blocks", "block_size")},
        group=sizes["num_heads"] // sizes["kv_heads"],
        causal=causal,
        window=window,
        tree_words=sizes.get("words", 0),
    )


def merges_later(variant: Variant, tiling: Tiling) -> bool:
    """Return whether a tile's splits are left to merge_splits.cu, and not merged by the last of their blocks."""
    return variant.is_latent or tiling.rows >= TALL_ROWS


def choose_queues(variant: Variant, step: Step, has_drafts: bool, device: Device) -> list[Queue]:
    return list(dict.fromkeys(_queue(variant, step, rows, device) for rows in _expected_rows(step, has_drafts)))


def space(variant: Variant, step: Step, device: Device) -> Space:
    """Return the space for every tiling, so that a workspace for the largest shapes serves all smaller ones."""
    queues = [_queue(variant, step, rows, device) for rows in TILE_ROWS]
    rows = max(queue.split_budget * queue.tiling.rows for queue in queues) * step.kv_heads
    return Space(
        items=max(queue.capacity for queue in queues) * WORK_ITEM_BYTES,
        counters=COUNTER_BYTES + 4 * max(queue.semaphores for queue in queues) * step.kv_heads,
        partials=(rows * 8, rows * variant.value_size * 4),
    )


def launch(
    variant: Variant,
    step: Step,
    packed_keys: int,
    queues: Sequence[Queue],
    pointers: tuple[Pointer, ...],
    device: Device,
    is_shared: bool = False,
) -> Launch:
    """Plan schedule.cu. `pointers` are the `Lengths`, then two queues' items, and then their counters."""
    bounds = (0, MAX_SHORT_ROWS, INT32_MAX) if len(queues) == 2 else (0, INT32_MAX)
    rules = [_rule(variant, step, queue, bounds[i] + 1, bounds[i + 1], is_shared) for i, queue in enumerate(queues)]
    constants = ScheduleConstants(step, max_length(step), packed_keys, tuple(rules))
    return Launch(kernel(device), (len(queues), 1), THREADS, pointers, bytes(constants))


def max_length(step: Step) -> int:
    return int(min(step.table_width * step.block_size, MAX_LENGTH))


def _expected_rows(step: Step, has_drafts: bool) -> list[int]:
    """Return the query rows to expect of a sequence in each queue: short sequences first, then prefills.

    A step with one token for each sequence is taken for decode, which must not pay for a second launch. Nor must
    a step of drafts. A prefill in such a step is still computed correctly, but in short tiles.
    """
    if step.tokens == step.batch:
        return [step.group]
    rows = step.tokens * step.group
    if step.batch <= 1:
        return [rows]
    mean_rows = ceil_div(step.tokens, step.batch) * step.group
    if has_drafts:
        return [mean_rows]
    short = mean_rows if mean_rows <= MAX_SHORT_ROWS else step.group
    return [short, rows] if rows > MAX_SHORT_ROWS else [short]


def _queue(variant: Variant, step: Step, rows: int, device: Device) -> Queue:
    tiling = choose_tiling(variant, min(rows, step.tokens * step.group), device)
    # Each sequence that has tokens, and the padding, can leave most of a tile empty.
    max_empty_rows = tiling.rows - math.gcd(step.group, tiling.rows)
    row_tiles = (step.tokens * step.group + min(step.batch + 1, step.tokens) * max_empty_rows) // tiling.rows
    wave = max(device.multiprocessors * tiling.resident_blocks // step.kv_heads, 1)
    # A ragged step ends in several waves of small items. Tall tiles get fewer, as their partial results are large.
    waves = min(8, 256 // tiling.rows)
    split_budget = min(waves * wave, row_tiles * ceil_div(max_length(step), tiling.keys))
    check_count("the number of tiles", (row_tiles + split_budget) * step.kv_heads)
    return Queue(tiling, wave, split_budget, row_tiles + split_budget, merges_later(variant, tiling))


def _rule(variant: Variant, step: Step, queue: Queue, min_rows: int, max_rows: int, is_shared: bool) -> QueueRule:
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
        # The layers that share a schedule each have semaphores of their own.
        semaphores=0 if is_shared else queue.semaphores * step.kv_heads,
    )
