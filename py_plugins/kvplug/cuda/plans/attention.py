"""The launches of XQAAttention, MLAPrefill and MLADecode: a schedule, then a kernel for each queue that it fills."""

from kvplug.cuda.device import Device
from kvplug.cuda.plan import WORKSPACE, Kernel, Launch, Plan, Pointer
from kvplug.cuda.plans import schedule
from kvplug.cuda.plans.attention_constants import attention_constants
from kvplug.cuda.plans.attributes import check_count
from kvplug.cuda.plans.schedule import MAX_LENGTH, Step, plan_schedule, step_of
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
INDICES = ("block_table", "cu_seqlens_k", "cache_offsets", "tree_mask")
MERGE_THREADS = 512


def kernels(variant: Variant, device: Device, rows: int = INT32_MAX) -> set[Kernel]:
    """Return the kernels for sequences of up to `rows` query rows."""
    tilings = (choose_tiling(variant, min(rows, height), device) for height in TILE_ROWS)
    merges = [_merge_kernel(variant, device)] if variant.is_latent else []
    return {schedule.kernel(device), *(tiling.kernel for tiling in tilings), *merges}


def kernels_up_to(op: str, call: Call, device: Device) -> set[Kernel]:
    step = step_of(call)
    return kernels(Variant.of(op, call), device, step.tokens * step.group)


def plan(op: str, call: Call, device: Device) -> Plan:
    """Plan for any lengths that the shapes allow. The schedule kernel divides the work once it can read them."""
    variant = Variant.of(op, call)
    step = step_of(call)
    packed_keys = call.known_sizes.get("keys", 0)
    check_count("keys", packed_keys, MAX_LENGTH)
    constants = attention_constants(variant, step, call.attributes)
    constants.heads_together = _heads_together(variant, step, packed_keys, device)
    if not step.tokens:
        return Plan()

    work = plan_schedule(variant, step, packed_keys, device)
    rotary_keys = Pointer("latent_cache", (variant.rotary_pitch - variant.rotary_size) * variant.cache.itemsize)
    inputs = (*map(Pointer, OPERANDS[op]), rotary_keys, *map(Pointer, INDICES))
    launches = [work.launch]
    for queue, workspace in zip(work.queues, work.pointers, strict=True):
        tiling = queue.tiling
        constants.tile_rows = tiling.rows
        attend = Launch(
            tiling.kernel,
            grid=(min(queue.first_wave * step.kv_heads, device.multiprocessors * tiling.resident_blocks), 1),
            threads=tiling.threads,
            pointers=(*inputs, *workspace, Pointer("output"), Pointer("lse")),
            constants=bytes(constants),
            shared_bytes=tiling.shared_bytes,
            # Only the first attention kernel overlaps the schedule kernel.
            programmatic_launch=device.architecture >= 90 and len(launches) == 1,
        )
        launches.append(attend)
        if variant.is_latent and queue.split_budget > 1:
            launches.append(
                Launch(
                    _merge_kernel(variant, device),
                    grid=(min(queue.split_budget, 2 * device.multiprocessors), 1),
                    threads=MERGE_THREADS,
                    pointers=attend.pointers,
                    constants=attend.constants,
                    programmatic_launch=device.architecture >= 90,
                )
            )

    aligned = {name for name, spec in call.inputs.items() if spec.dtype != INT32} | {"output"}
    if variant.activation.itemsize > 1:  # the kernels can load such a query from any address
        aligned.remove(OPERANDS[op][0])
    alignments = dict.fromkeys(sorted(aligned), work.queues[0].tiling.alignment) | {WORKSPACE: 16}
    return Plan(tuple(launches), work.workspace_bytes, alignments)


def _merge_kernel(variant: Variant, device: Device) -> Kernel:
    vector_size = 4 if variant.uses_tensor_cores else 1
    return Kernel.of("attention/merge_splits.cu", device.architecture, **variant.macros, vector_size=vector_size)


def _heads_together(variant: Variant, step: Step, packed_keys: int, device: Device) -> int:
    """Return how many KV heads' packed keys and values fit in half of L2. Each of their tiles reads them again."""
    head_bytes = packed_keys * (variant.key_size + variant.value_size) * variant.stored.itemsize
    fitting = min(device.l2_bytes // 2 // max(head_bytes, 1), step.kv_heads)
    return next((heads for heads in range(fitting, 1, -1) if step.kv_heads % heads == 0), 1)
