"""XQAAttention's launches: plugins/cuda/attention/schedule.cu, then a kernel for each queue of work that it fills."""

import math
from ctypes import Structure, c_float, c_int32
from itertools import accumulate
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import WORKSPACE, Kernel, Launch, Plan, Pointer
from kvplug.cuda.plans.attributes import HeadValues, Placement, check_count, head_values, placement
from kvplug.cuda.plans.tiling import TILE_ROWS, Tiling, choose_tiling
from kvplug.dtypes import DType
from kvplug.ops.schema import FLOAT32_MAX, INT32_MAX, Call

# Less than int32 holds, so that a position some tiles past the end still fits.
MAX_LENGTH = 2**31 - 2**12
# A sequence with more rows than this is a prefill.
MOST_SHORT_ROWS = 64
WORK_ITEM_BYTES = 32
SCHEDULE_THREADS = 256


class Step(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("tokens", "batch", "kv_heads", "group")),
        *((name, c_int32) for name in ("table_width", "num_blocks", "block_size", "causal", "window", "tree_words")),
    ]


class QueueRule(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("fewest_rows", "most_rows", "tile_rows", "tile_keys", "first_wave")),
        *((name, c_int32) for name in ("wave", "split_budget", "least_share")),
        ("key_cost", c_float),
    ]


class ScheduleConstants(Structure):
    _fields_ = [("step", Step), ("max_length", c_int32), ("rules", QueueRule * 2)]


class AttentionConstants(Structure):
    _fields_ = [
        ("query_placement", Placement),
        ("step", Step),
        *((name, c_int32) for name in ("key_size", "value_size")),
        *((name, c_float) for name in ("scale", "softcap", "inverse_softcap")),
        ("has_sinks", c_int32),
        ("head_values", HeadValues),
    ]


class Queue(NamedTuple):
    """The room that a tiling needs, in work items. Each item is taken once for each KV head."""

    tiling: Tiling
    wave: int  # the items that fill the card once
    split_budget: int
    capacity: int


def kernels(
    activation: DType, cache: DType, sizes: tuple[int, int], device: Device, rows: int = INT32_MAX
) -> set[Kernel]:
    """For sequences of up to so many rows."""
    tilings = (choose_tiling(activation, cache, sizes, min(rows, height), device) for height in TILE_ROWS)
    return {_schedule_kernel(device), *(tiling.kernel for tiling in tilings)}


def reachable(call: Call, device: Device) -> set[Kernel]:
    step = _step(call)
    return kernels(*_variant(call), device, step.tokens * step.group)


def plan(call: Call, device: Device) -> Plan:
    """Right for any lengths that the shapes allow: the schedule kernel cuts the work once it can see them."""
    step = _step(call)
    constants = _attention_constants(call, step)
    if not step.tokens:
        return Plan()

    def queue_for(rows: int) -> Queue:
        return _queue(step, choose_tiling(*_variant(call), min(rows, step.tokens * step.group), device), device)

    queues = list(dict.fromkeys(map(queue_for, _expected_rows(step))))
    # With room for any tiling, a workspace for the largest shapes serves all smaller ones.
    room, workspace_bytes = _lay_out([*map(queue_for, TILE_ROWS)], step.kv_heads, constants.value_size)
    items, counters, partials = room[:2], room[2:4], room[4:]
    bounds = (0, MOST_SHORT_ROWS, INT32_MAX) if len(queues) == 2 else (0, INT32_MAX)
    rules = tuple(_rule(queue, bounds[i] + 1, bounds[i + 1]) for i, queue in enumerate(queues))
    schedule = Launch(
        _schedule_kernel(device),
        grid=(len(queues), 1),
        threads=SCHEDULE_THREADS,
        pointers=(Pointer("seq_lens"), Pointer("cu_seqlens_q"), *items, *counters),
        constants=bytes(ScheduleConstants(step, _max_length(step), rules)),
    )
    inputs = [*map(Pointer, ("query", "key_cache", "value_cache", "block_table", "tree_mask"))]
    attention = [
        Launch(
            queue.tiling.kernel,
            grid=(min(rules[i].first_wave * step.kv_heads, device.multiprocessors * queue.tiling.resident_blocks), 1),
            threads=queue.tiling.threads,
            pointers=(*inputs, items[i], counters[i], *partials, Pointer("output"), Pointer("lse")),
            constants=bytes(constants),
            shared_bytes=queue.tiling.shared_bytes,
            starts_early=i == 0 and device.architecture >= 90,
        )
        for i, queue in enumerate(queues)
    ]
    alignments = dict.fromkeys(("key_cache", "value_cache", "output"), queues[0].tiling.alignment) | {WORKSPACE: 16}
    return Plan((schedule, *attention), workspace_bytes, alignments)


def _schedule_kernel(device: Device) -> Kernel:
    return Kernel.of("attention/schedule.cu", device.architecture)


def _variant(call: Call) -> tuple[DType, DType, tuple[int, int]]:
    sizes = call.known_sizes
    return call.inputs["query"].dtype, call.inputs["key_cache"].dtype, (sizes["key_size"], sizes["value_size"])


def _step(call: Call) -> Step:
    sizes, given = call.known_sizes, call.attributes
    check_count("num_heads", sizes["num_heads"], 2**16)
    check_count("batch", sizes["batch"], 2**30)
    check_count("tokens times num_heads", sizes["tokens"] * sizes["num_heads"], 2**30)
    check_count("num_blocks times block_size", sizes["num_blocks"] * sizes["block_size"])
    return Step(
        **{name: sizes[name] for name in ("tokens", "batch", "kv_heads", "table_width", "num_blocks", "block_size")},
        group=sizes["num_heads"] // sizes["kv_heads"],
        causal=given["causal"],
        window=given["window"],
        tree_words=sizes.get("words", 0),
    )


def _attention_constants(call: Call, step: Step) -> AttentionConstants:
    sizes, given = call.known_sizes, call.attributes
    scale = sizes["key_size"] ** -0.5 if given["scale"] is None else given["scale"]
    softcap = _in_base_2(given["softcap"])
    return AttentionConstants(
        placement(given, "q", sizes["num_heads"], sizes["key_size"]),
        step,
        sizes["key_size"],
        sizes["value_size"],
        scale=_in_base_2(scale),
        softcap=softcap,
        inverse_softcap=min(1 / softcap, FLOAT32_MAX) if softcap else 0,
        has_sinks=given["sinks"] is not None,
        head_values=head_values(given["k_scales"], given["v_scales"], [*map(_in_base_2, given["sinks"] or ())]),
    )


def _in_base_2(logit: float) -> float:
    return max(-FLOAT32_MAX, min(logit * math.log2(math.e), FLOAT32_MAX))


def _max_length(step: Step) -> int:
    return int(min(step.table_width * step.block_size, MAX_LENGTH))


def _expected_rows(step: Step) -> list[int]:
    """Of the sequences of each queue: short ones, then prefills.

    A token a sequence is taken for decode, which must not pay for a second launch. A prefill that hides in such a
    step comes out right, in low tiles.
    """
    if step.tokens == step.batch:
        return [step.group]
    rows = step.tokens * step.group
    if step.batch <= 1:
        return [rows]
    usual = -(-step.tokens // step.batch) * step.group
    short = usual if usual <= MOST_SHORT_ROWS else step.group
    return [short, rows] if rows > MOST_SHORT_ROWS else [short]


def _queue(step: Step, tiling: Tiling, device: Device) -> Queue:
    # Each sequence that has tokens, and the padding, can leave most of a tile empty.
    most_empty_rows = tiling.rows - math.gcd(step.group, tiling.rows)
    row_tiles = (step.tokens * step.group + min(step.batch + 1, step.tokens) * most_empty_rows) // tiling.rows
    wave = max(device.multiprocessors * tiling.resident_blocks // step.kv_heads, 1)
    # Several waves of small items even out a ragged step. High tiles get fewer, for their partial results are large.
    waves = min(8, 256 // tiling.rows)
    split_budget = min(waves * wave, row_tiles * -(-_max_length(step) // tiling.keys))
    check_count("the number of tiles", (row_tiles + split_budget) * step.kv_heads)
    return Queue(tiling, wave, split_budget, capacity=row_tiles + split_budget)


def _rule(queue: Queue, fewest_rows: int, most_rows: int) -> QueueRule:
    tiling = queue.tiling
    return QueueRule(
        fewest_rows,
        most_rows,
        tiling.rows,
        tiling.keys,
        first_wave=min(queue.wave + 1, queue.capacity),
        wave=queue.wave,
        split_budget=queue.split_budget,
        least_share=32 * max(tiling.rows, 16) // tiling.keys,
        key_cost=tiling.key_cost,
    )


def _lay_out(queues: list[Queue], kv_heads: int, value_size: int) -> tuple[list[Pointer], int]:
    """Items and counters for two queues. Their kernels run in turn, and so share the partial sums and outputs."""
    items = max(queue.capacity for queue in queues) * WORK_ITEM_BYTES
    counters = 4 * (2 + max(queue.split_budget for queue in queues) * kv_heads)
    rows = max(queue.split_budget * queue.tiling.rows for queue in queues) * kv_heads
    sizes = (items, items, counters, counters, rows * 8, rows * value_size * 4)
    *starts, end = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    return [Pointer(WORKSPACE, start) for start in starts], end
