"""The launches of XQAAttention, MLAPrefill and MLADecode: a schedule, then a kernel for each queue that it fills."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import WORKSPACE, Kernel, Launch, Plan, Pointer, lay_out
from kvplug.cuda.plans import schedule
from kvplug.cuda.plans.attention_constants import AttentionConstants, attention_constants
from kvplug.cuda.plans.attributes import check_count
from kvplug.cuda.plans.schedule import MAX_LENGTH, Lengths, Queue, Step, merges_later, step_of
from kvplug.cuda.plans.tiling import TILE_ROWS, choose_tiling
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import INT32
from kvplug.ops.schema import INT32_MAX, Call

# The tensors that the kernels take for their queries, keys and values.
OPERANDS = {
    "XQAAttention": ("query", "key_cache", "value_cache"),
    "MLAPrefill": ("q", "k_nope", "v"),
    "MLADecode": ("q", "latent_cache", "latent_cache"),
}
MERGE_THREADS = 512


class Tensors(NamedTuple):
    """Where one attention reads and writes, by default in the stored ops' tensors."""

    query: Pointer
    keys: Pointer
    values: Pointer
    output: Pointer = Pointer("output")
    lse: Pointer = Pointer("lse")
    latent_cache: str = "latent_cache"
    lengths: Lengths = Lengths()


class Placed(NamedTuple):
    """A queue, with the memory that its kernel uses."""

    queue: Queue
    items: Pointer
    counters: Pointer
    partials: Sequence[Pointer]  # the splits' sums, and their outputs


def kernels(variant: Variant, device: Device, rows: int = INT32_MAX) -> set[Kernel]:
    """Return the kernels that attend for sequences of up to `rows` query rows."""
    tilings = [choose_tiling(variant, min(rows, height), device) for height in TILE_ROWS]
    merges = [_merge_kernel(variant, device) for tiling in tilings if merges_later(variant, tiling)]
    return {*(tiling.kernel for tiling in tilings), *merges}


def kernels_up_to(op: str, call: Call, device: Device) -> set[Kernel]:
    step = step_of(call)
    return {schedule.kernel(device), *kernels(Variant.of(op, call), device, step.tokens * step.group)}


def plan(op: str, call: Call, device: Device) -> Plan:
    """Plan for any lengths that the shapes allow. The schedule kernel divides the work once it can read them."""
    variant = Variant.of(op, call)
    step = step_of(call)
    packed_keys = call.known_sizes.get("keys", 0)
    check_count("keys", packed_keys, MAX_LENGTH)
    constants = constants_for(variant, step, call.attributes, packed_keys, device)
    if not step.tokens:
        return Plan()

    # A tree mask, and as many tokens for each sequence, are all that the shapes can show of a step of drafts.
    has_drafts = bool(step.tree_words and step.batch and step.tokens % step.batch == 0)
    queues = schedule.choose_queues(variant, step, has_drafts, device)
    space = schedule.space(variant, step, device)
    parts, workspace_bytes = lay_out(space.items, space.items, space.counters, space.counters, *space.partials)
    items, counters, partials = parts[:2], parts[2:4], parts[4:]
    placed = [Placed(queue, items[i], counters[i], partials) for i, queue in enumerate(queues)]
    query, keys, values = map(Pointer, OPERANDS[op])
    launches = (
        schedule.launch(variant, step, packed_keys, queues, (*Lengths(), *items, *counters), device),
        *attend(variant, constants, Tensors(query, keys, values), placed, device),
    )

    aligned = {name for name, spec in call.inputs.items() if spec.dtype != INT32} | {"output"}
    if variant.activation.itemsize > 1:  # the kernels can load such a query from any address
        aligned.remove(OPERANDS[op][0])
    alignments = dict.fromkeys(sorted(aligned), queues[0].tiling.alignment) | {WORKSPACE: 16}
    return Plan(launches, workspace_bytes, alignments)


def constants_for(
    variant: Variant, step: Step, attributes: Mapping[str, Any], packed_keys: int, device: Device
) -> AttentionConstants:
    constants = attention_constants(variant, step, attributes)
    constants.heads_together = _heads_together(variant, step, packed_keys, device)
    return constants


def attend(
    variant: Variant, constants: AttentionConstants, tensors: Tensors, placed: Sequence[Placed], device: Device
) -> list[Launch]:
    """Return the launches that work through filled queues."""
    kv_heads = constants.step.kv_heads
    inputs = (
        tensors.query,
        tensors.keys,
        tensors.values,
        Pointer(tensors.latent_cache, (variant.rotary_pitch - variant.rotary_size) * variant.cache.itemsize),
        Pointer("block_table"),
        tensors.lengths.cu_seqlens_k,
        tensors.lengths.cache_offsets,
        Pointer("tree_mask"),
    )
    launches = []
    for queue, items, counters, partials in placed:
        tiling = queue.tiling
        constants.tile_rows = tiling.rows
        constants.merges_later = queue.merges_later
        attention = Launch(
            tiling.kernel,
            grid=(min(queue.first_wave * kv_heads, device.multiprocessors * tiling.resident_blocks), 1),
            threads=tiling.threads,
            pointers=(*inputs, items, counters, *partials, tensors.output, tensors.lse),
            constants=bytes(constants),
            shared_bytes=tiling.shared_bytes,
        )
        launches.append(attention)
        if queue.merges_later and queue.split_budget > 1:
            grid = (min(queue.split_budget * kv_heads, 2 * device.multiprocessors), 1)
            merge = _merge_kernel(variant, device)
            launches.append(replace(attention, kernel=merge, grid=grid, threads=MERGE_THREADS, shared_bytes=0))
    return launches


def _merge_kernel(variant: Variant, device: Device) -> Kernel:
    vector_size = 4 if variant.uses_tensor_cores else 1
    return Kernel.of("attention/merge_splits.cu", device.architecture, **variant.macros, vector_size=vector_size)


def _heads_together(variant: Variant, step: Step, packed_keys: int, device: Device) -> int:
    """Return how many KV heads' packed keys and values fit in half of L2. Each of their tiles reads them again."""
    head_bytes = packed_keys * (variant.key_size + variant.value_size) * variant.stored.itemsize
    fitting = min(device.l2_bytes // 2 // max(head_bytes, 1), step.kv_heads)
    return next((heads for heads in range(fitting, 1, -1) if step.kv_heads % heads == 0), 1)
