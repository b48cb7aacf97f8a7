"""The launches of the fused layers: prepare_layer.cu, and then attention from a schedule that the layers share."""

from collections.abc import Mapping, Sequence
from ctypes import Structure, c_int32, c_int64
from typing import Any

from kvplug.cuda.device import Device
from kvplug.cuda.plan import WORKSPACE, Kernel, Launch, Plan, Pointer, ceil_div, lay_out
from kvplug.cuda.plans import attention, prepare_layer
from kvplug.cuda.plans.attention import Placed, Tensors
from kvplug.cuda.plans.prepare_layer import NO_ROWS, Reset, Rows
from kvplug.cuda.plans.shared_schedule import SharedSchedule
from kvplug.cuda.plans.variant import Variant
from kvplug.ops.fused.attention_schedule import Work
from kvplug.ops.schema import Call

WEIGHT_THREADS = 256
LATENT_CACHE = Pointer("latent_cache_out")


class WeightConstants(Structure):
    _fields_ = [("rows", c_int64), ("sizes", c_int32 * 2)]


def plan_attention_layer(call: Call, device: Device) -> Plan:
    """Plan AttentionLayer, or SharedCacheLayer, which writes no keys and values."""
    given = call.attributes
    sizes = call.known_sizes
    if not sizes["tokens"]:
        return Plan()
    (shared,) = _schedules(call)
    variant = shared.variant
    space = shared.space(device)
    # Queries that need no norm and no rotation are read where they are.
    moved_heads = shared.num_heads if given["rotary_size"] or given["q_epsilon"] is not None else 0
    query_bytes = sizes["tokens"] * moved_heads * variant.key_size * variant.activation.itemsize
    parts, workspace_bytes = lay_out(space.counters, space.counters, *space.partials, query_bytes)
    placed = shared.placed("schedule", parts[:2], parts[2:4], device)

    writes = "key" in call.inputs
    keys, values = (Pointer(f"{name}_cache_out" if writes else f"{name}_cache") for name in ("key", "value"))
    query = parts[4] if moved_heads else Pointer("query")
    qkv = (
        Rows(Pointer("query"), query, moved_heads, variant.key_size),
        Rows(Pointer("key"), keys, shared.kv_heads, variant.key_size) if writes else NO_ROWS,
        Rows(Pointer("value"), values, shared.kv_heads, variant.value_size) if writes else NO_ROWS,
    )
    attributes = {**given, "q_strides": None, "q_offset": 0} if moved_heads else given
    launches = (
        prepare_layer.launch(call, variant, qkv, _resets(shared, "schedule", placed), device),
        *_attend(shared, attributes, Tensors(query, keys, values), placed, device),
    )
    return Plan(launches, workspace_bytes, _alignments("output", keys.tensor, values.tensor, "schedule"))


def plan_latent_layer(call: Call, device: Device) -> Plan:
    if not call.known_sizes["tokens"]:
        return Plan()
    (shared,) = _schedules(call)
    space = shared.space(device)
    parts, workspace_bytes = lay_out(space.counters, space.counters, *space.partials)
    placed = shared.placed("schedule", parts[:2], parts[2:], device)
    launches = (
        _write_latents(shared, _resets(shared, "schedule", placed), device),
        *_attend(shared, call.attributes, Tensors(Pointer("q"), LATENT_CACHE, LATENT_CACHE), placed, device),
    )
    return Plan(launches, workspace_bytes, _alignments("output", LATENT_CACHE.tensor, "schedule"))


def plan_hybrid_latent_layer(call: Call, device: Device) -> Plan:
    sizes = call.known_sizes
    if not sizes["tokens"]:
        return Plan()
    prefix, own = _schedules(call)
    spaces = [prefix.space(device), own.space(device)]
    rows = sizes["tokens"] * sizes["num_heads"]
    # The two attentions run one after the other, so they share the partial results.
    parts, workspace_bytes = lay_out(
        *(space.counters for space in spaces for _ in range(2)),
        *map(max, *(space.partials for space in spaces)),
        4 * rows,
        4 * rows,
    )
    partials, (prefix_lse, own_lse) = parts[4:6], parts[6:]
    prefix_queues = prefix.placed("schedule", parts[:2], partials, device)
    own_queues = own.placed("own_schedule", parts[2:4], partials, device)
    resets = [*_resets(prefix, "schedule", prefix_queues), *_resets(own, "own_schedule", own_queues)]

    own_output = Pointer("own_output")
    cleared = NO_ROWS if own_queues else Rows(target=own_output, heads=own.num_heads, size=own.variant.value_size)
    tensors = Tensors(Pointer("q"), LATENT_CACHE, LATENT_CACHE, lse=prefix_lse)
    launches = [
        _write_latents(prefix, resets, device, cleared),
        *_attend(prefix, call.attributes, tensors, prefix_queues, device),
    ]
    if own_queues:
        query, keys, values = map(Pointer, ("own_q", "k_nope", "v"))
        tensors = Tensors(query, keys, values, own_output, own_lse, LATENT_CACHE.tensor, own.lengths)
        launches += _attend(
            own, {**call.attributes, "q_scale": 1, "k_scale": 1, "v_scale": 1}, tensors, own_queues, device
        )
        weight = Launch(
            weight_kernel(own.variant, device),
            grid=(ceil_div(32 * rows, WEIGHT_THREADS), 1),
            threads=WEIGHT_THREADS,
            pointers=(Pointer("output"), own_output, prefix_lse, own_lse),
            constants=bytes(WeightConstants(rows, (prefix.variant.value_size, own.variant.value_size))),
        )
        launches.append(weight)
    aligned = _alignments("output", "own_output", "k_nope", "v", LATENT_CACHE.tensor, "schedule", "own_schedule")
    return Plan(tuple(launches), workspace_bytes, aligned)


def weight_kernel(variant: Variant, device: Device) -> Kernel:
    return Kernel.of("attention/weight_parts.cu", device.architecture, activation=variant.activation)


def kernels_up_to(call: Call, device: Device) -> set[Kernel]:
    kernels = set()
    for shared in _schedules(call):
        step = shared.step()
        kernels |= attention.kernels(shared.variant, device, step.tokens * step.group)
        kernels.add(own_kernel(shared.variant, device))
    return kernels


def own_kernel(variant: Variant, device: Device) -> Kernel:
    """Return the kernel that a fused layer needs beside this variant's attention."""
    return weight_kernel(variant, device) if variant.is_packed else prepare_layer.kernel(variant, device)


def _schedules(call: Call) -> list[SharedSchedule]:
    """Return the configuration of each schedule that a layer reads."""
    sizes = call.known_sizes
    heads = sizes["num_heads"]
    if "query" in call.inputs:
        types = call.inputs["query"].dtype, call.inputs["key_cache"].dtype
        variant = Variant("XQAAttention", *types, sizes["key_size"], sizes["value_size"])
        return [SharedSchedule(Work.KEY_VALUE, variant, call, heads, sizes["kv_heads"])]
    latent = Variant.of("MLADecode", call)
    if "own_q" not in call.inputs:
        return [SharedSchedule(Work.LATENT, latent, call, heads, 1)]
    own = Variant(
        "MLAPrefill",
        latent.activation,
        latent.cache,
        key_size=sizes["nope_size"],
        value_size=sizes["value_size"],
        rotary_size=latent.key_size - latent.value_size,
        rotary_pitch=latent.key_size,
    )
    return [
        SharedSchedule(Work.PREFIX, latent, call, heads, 1),
        SharedSchedule(Work.OWN_TOKENS, own, call, heads, heads),
    ]


def _resets(shared: SharedSchedule, tensor: str, placed: Sequence[Placed]) -> list[Reset]:
    _, scheduled = shared.parts(tensor, [])
    return [
        Reset(scheduled[i], each.counters, each.queue.semaphores * shared.kv_heads) for i, each in enumerate(placed)
    ]


def _write_latents(shared: SharedSchedule, resets: Sequence[Reset], device: Device, cleared: Rows = NO_ROWS) -> Launch:
    latents = Rows(Pointer("row"), LATENT_CACHE, 1, shared.variant.key_size)
    return prepare_layer.launch(shared.call, shared.variant, (NO_ROWS, latents, NO_ROWS), resets, device, cleared)


def _attend(
    shared: SharedSchedule, attributes: Mapping[str, Any], tensors: Tensors, placed: Sequence[Placed], device: Device
) -> list[Launch]:
    sizes = shared.call.known_sizes
    step = shared.step(**{name: sizes.get(name, 0) for name in ("table_width", "num_blocks", "block_size", "words")})
    constants = attention.constants_for(shared.variant, step, attributes, shared.packed_keys, device)
    return attention.attend(shared.variant, constants, tensors, placed, device)


def _alignments(*tensors: str) -> dict[str, int]:
    return dict.fromkeys((*tensors, WORKSPACE), 16)
