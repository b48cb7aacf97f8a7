"""The real schedule kernel's work items, played out on a model of an H100.

Every block runs at its equal share of the card, whichever of memory and arithmetic binds. One that is alone does not
speed up, as it would on a card. The times are estimates, not measurements.
"""

import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

from kvplug.cuda.device import Device
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import uploaded
from kvplug.cuda.plan import Plan
from kvplug.cuda.plans import planned
from kvplug.dtypes import FLOAT16, INT32
from kvplug.ops.schema import TensorSpec

H100 = Device(90, 132, 50 * 2**20)
BYTES, FLOPS = 3e6, 600e6  # in a microsecond
START = 2.0  # to draw an item, read it, look up its pages, and wait for the first keys
ARRIVAL, TRIP, LAUNCH = 0.7, 0.4, 1.5  # a fenced atomic, eight loads in flight from L2, and an overlapped launch
MERGED_TOGETHER = 16
WORK_ITEM = np.dtype(
    [(name, INT32) for name in ("kind", "sequence", "first_token", "count", "length", "row_tile")]
    + [("split", np.int16), ("splits", np.int16), ("first_partial", INT32)]
)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    size: int  # 576 for MLADecode
    queries: int = 1

    def __str__(self):
        return f"{self.heads}/{self.kv_heads}/{self.size} x {self.queries}"


class Outcome(NamedTuple):
    ideal: float  # microseconds, if the unsplit sequences could be spread evenly at no cost
    busy: float  # the share of the multiprocessors' time in which they have work
    useful: float  # the ideal over the time taken: the cost of splitting is lost, as is one idle block of two


def scheduled(plan, queue=0, **indices):
    """The work items that the schedule kernel makes."""
    schedule = plan.launches[0]
    start, counters = (schedule.pointers[4 + queue + i].offset for i in (0, 2))
    workspace = uploaded(np.zeros(plan.launches[1].pointers[10].offset // 4, INT32))  # up to the partial results
    views = [*(uploaded(np.array(values, INT32)) for values in indices.values()), workspace]
    PreparedPlan(Plan((schedule,)), [*indices, "workspace"]).launch([view.address for view in views], 0)
    words, kv_heads = workspace.download(), np.frombuffer(schedule.constants, INT32)[2]
    return np.frombuffer(words, WORK_ITEM, words[counters // 4] // kv_heads, start)


def plan_of(shape, lengths, device=H100):
    """It is given the longest length that the table allows, and nothing else about them."""
    batch, cache = len(lengths), TensorSpec(FLOAT16, (1, 2**18, shape.kv_heads, shape.size))
    query = TensorSpec(FLOAT16, (batch * shape.queries, shape.heads, shape.size))
    indices = [TensorSpec(INT32, extents) for extents in ((batch, 1), (batch,), (batch + 1,))]
    if shape.size == 576:
        return planned("MLADecode", (query, cache, *indices), (("latent_size", 512), ("scale", 1.0)), device)[1]
    return planned("XQAAttention", (query, cache, cache, *indices), (), device)[1]


def simulate(shape, lengths):
    plan, is_latent = plan_of(shape, lengths), shape.size == 576
    items = scheduled(plan, seq_lens=lengths, cu_seqlens_q=np.arange(len(lengths) + 1) * shape.queries)
    launch, rows = plan.launches[1], shape.heads // shape.kv_heads * shape.queries
    macros = dict(launch.kernel.macros)
    tile_rows, tile_keys = (int(macros[f"{side}_WARPS"]) * int(macros[f"WARP_{side}S"]) for side in ("ROW", "KEY"))
    value_size, row_tiles = int(macros["VALUE_SIZE"]), -(-rows // tile_rows)
    two_fit = launch.threads <= 128 and launch.shared_bytes <= H100.shared_bytes(2)
    slots = H100.multiprocessors * (1 + two_fit)
    key_bytes = 2 * (shape.size + (0 if is_latent else value_size))
    tile_time = tile_keys * slots * max(key_bytes / BYTES, 2 * tile_rows * (shape.size + value_size) / FLOPS)
    partial_floats = min(rows, tile_rows) * value_size
    passes = -(-partial_floats // 4 // launch.threads)
    key_tiles = [-(-int(length) // tile_keys) for length in lengths]

    merges_later = len(plan.launches) > 2 and plan.launches[2].kernel.name == "merge_splits"
    arrived = Counter()

    def work(sequence, row_tile, split, splits, kv_head):
        """The times of its stages. Whether it merges a group is known only once it arrives there."""
        yield START + tile_time * (key_tiles[sequence] // splits + (split < key_tiles[sequence] % splits))
        stride = 1
        while stride < splits and not merges_later:
            first = split - split % (stride * MERGED_TOGETHER)
            members = min(MERGED_TOGETHER, -(-(splits - first) // stride))
            if members > 1:
                yield ARRIVAL
                arrived[group := (sequence, row_tile, kv_head, first, stride)] += 1
                if arrived[group] < members:
                    return
                yield passes * -(-members // 8) * TRIP
            stride *= MERGED_TOGETHER

    listed = items[["sequence", "row_tile", "split", "splits"]].tolist()
    queue = (work(*item, head) for item in listed for head in range(shape.kv_heads))
    ends, running = [0.0] * slots, [(0.0, block, iter(())) for block in range(launch.grid[0])]
    while running:
        now, block, stages = heapq.heappop(running)
        if (time := next(stages, None)) is not None:
            heapq.heappush(running, (now + time, block, stages))
        elif stages := next(queue, None):
            heapq.heappush(running, (now, block, stages))
        else:
            ends[block] = now

    worked, taken = np.reshape(ends, (-1, H100.multiprocessors)).max(axis=0).mean(), max(ends)
    if merges_later:
        merging = np.count_nonzero(items["splits"] > 1) * shape.kv_heads * 4 * partial_floats / BYTES
        worked, taken = worked + merging, taken + LAUNCH + merging
    ideal = (START * len(lengths) + tile_time * sum(key_tiles)) * row_tiles * shape.kv_heads / slots
    return Outcome(ideal, worked / taken, ideal / taken)
