"""XQAAttention's two launches: plugins/cuda/attention/schedule.cu, then a kernel that takes its work items."""

import math
from ctypes import Structure, c_float, c_int32
from itertools import accumulate

from kvplug.cuda.device import Device
from kvplug.cuda.plan import WORKSPACE, Kernel, Launch, Plan, Pointer
from kvplug.cuda.plans.attributes import HeadValues, Placement, check_count, head_values, placement
from kvplug.cuda.plans.tiling import TILE_ROWS, Tiling, choose_tiling
from kvplug.dtypes import DType
from kvplug.ops.schema import FLOAT32_MAX, Call

# Less than int32 holds, so that a position some tiles past the end still fits.
MAX_LENGTH = 2**31 - 2**12
WORK_ITEM_BYTES = 32
SCHEDULE_THREADS = 256


class Step(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("tokens", "batch", "kv_heads", "group")),
        *((name, c_int32) for name in ("table_width", "num_blocks", "block_size", "causal", "window", "tree_words")),
    ]


class ScheduleConstants(Structure):
    _fields_ = [
        ("step", Step),
        *((name, c_int32) for name in ("tile_rows", "tile_keys", "max_length", "split_budget", "capacity")),
        ("key_cost", c_float),
    ]


class AttentionConstants(Structure):
    _fields_ = [
        ("query_placement", Placement),
        ("step", Step),
        *((name, c_int32) for name in ("key_size", "value_size")),
        *((name, c_float) for name in ("scale", "softcap", "inverse_softcap")),
        ("has_sinks", c_int32),
        ("head_values", HeadValues),
    ]


def kernels(activation: DType, cache: DType, sizes: tuple[int, int], device: Device) -> set[Kernel]:
    tilings = (choose_tiling(activation, cache, sizes, rows, device) for rows in TILE_ROWS)
    return {_schedule_kernel(device), *(tiling.kernel for tiling in tilings)}


def plan(call: Call, device: Device) -> Plan:
    """Right for any lengths that the shapes allow: the schedule kernel cuts the work once it can see them."""
    step = _step(call)
    constants = _attention_constants(call, step)
    if not step.tokens:
        return Plan()
    types = call.inputs["query"].dtype, call.inputs["key_cache"].dtype
    sizes = constants.key_size, constants.value_size
    tiling = choose_tiling(*types, sizes, _likely_tokens(step.tokens, step.batch) * step.group, device)

    max_length = min(step.table_width * step.block_size, MAX_LENGTH)
    row_tiles = _most_row_tiles(step, tiling.rows)
    split_budget = _split_budget(step, tiling, row_tiles, max_length, device)
    # A split tile has several items in place of one.
    capacity = row_tiles + max(split_budget - 1, 0)
    check_count("the number of tiles", capacity * step.kv_heads)
    splits = split_budget * step.kv_heads
    (items, semaphores, split_sums, split_outputs), workspace_bytes = _lay_out(
        capacity * WORK_ITEM_BYTES, splits * 4, splits * tiling.rows * 8, splits * tiling.rows * sizes[1] * 4
    )
    schedule = Launch(
        _schedule_kernel(device),
        grid=(1, 1),
        threads=SCHEDULE_THREADS,
        pointers=(Pointer("seq_lens"), Pointer("cu_seqlens_q"), items, semaphores),
        constants=bytes(
            ScheduleConstants(step, tiling.rows, tiling.keys, max_length, split_budget, capacity, tiling.key_cost)
        ),
    )
    inputs = map(Pointer, ("query", "key_cache", "value_cache", "block_table", "tree_mask"))
    attention = Launch(
        tiling.kernel,
        grid=(capacity * step.kv_heads, 1),
        threads=tiling.threads,
        pointers=(*inputs, items, semaphores, split_sums, split_outputs, Pointer("output"), Pointer("lse")),
        constants=bytes(constants),
        shared_bytes=tiling.shared_bytes,
        starts_early=device.architecture >= 90,
    )
    alignments = dict.fromkeys(("key_cache", "value_cache", "output"), tiling.alignment) | {WORKSPACE: 16}
    return Plan((schedule, attention), workspace_bytes, alignments)


def _schedule_kernel(device: Device) -> Kernel:
    return Kernel.of("attention/schedule.cu", device.architecture)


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


def _likely_tokens(tokens: int, batch: int) -> int:
    """Of the longest query. Decode and drafts share the tokens evenly; otherwise expect a prefill among decodes."""
    if not batch or tokens < batch:
        return 1
    return tokens - batch + 1 if tokens % batch else tokens // batch


def _most_row_tiles(step: Step, tile_rows: int) -> int:
    """Each sequence that has tokens, and the padding, can leave most of a tile empty."""
    most_empty_rows = tile_rows - math.gcd(step.group, tile_rows)
    return int((step.tokens * step.group + min(step.batch + 1, step.tokens) * most_empty_rows) // tile_rows)


def _split_budget(step: Step, tiling: Tiling, row_tiles: int, max_length: int, device: Device) -> int:
    """The work items that fill the card once, or as many as there can be."""
    filling = max(device.multiprocessors * tiling.resident_blocks // step.kv_heads, 1)
    key_tiles = -(-max_length // tiling.keys)
    return int(min(filling, row_tiles * key_tiles)) if key_tiles > 1 else 0


def _lay_out(*sizes: int) -> tuple[list[Pointer], int]:
    *starts, end = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    return [Pointer(WORKSPACE, start) for start in starts], end
