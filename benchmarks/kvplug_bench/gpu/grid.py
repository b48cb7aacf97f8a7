"""Which steps are timed on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

from kvplug.dtypes import FLOAT8
from kvplug_bench.gpu.mla_workload import LATENT, NOPE, ROTARY, MLADecodeWorkload, MLAPrefillWorkload
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.workload import CONTEXT, DRAFT_TOKENS, PREFILL, SHAPES

BATCHES = (1, 8, 34, 64)  # 34 sequences of 8 KV heads just overfill an H100
MLA_HEADS = (16, 128)  # of DeepSeek-V2-Lite, and of V3


def gpu_workloads(
    shapes: Sequence[tuple[int, int, int]] = (),
    context: int = CONTEXT,
    prefill: int = PREFILL,
    batches: Sequence[int] = (),
) -> list[GpuWorkload]:
    """Return the steps of the shapes or, without any, those of the default shapes and of MLA."""
    batches = batches or BATCHES
    works: list[GpuWorkload] = []
    for shape in shapes or SHAPES:
        decode = GpuWorkload(*shape, context, 1)
        works += [
            *(replace(decode, batch=batch) for batch in batches),
            replace(decode, context=8 * context),
            replace(decode, batch=max(batches), cache=FLOAT8),
            replace(decode, batch=max(batches), queries=min(DRAFT_TOKENS, context)),
            replace(decode, context=prefill, queries=prefill),
        ]
    if shapes:
        return works
    for heads in MLA_HEADS:
        decode = MLADecodeWorkload(heads, 1, LATENT + ROTARY, context, 1)
        works += [
            *(replace(decode, batch=batch) for batch in sorted({min(batches), max(batches)})),
            replace(decode, batch=max(batches), cache=FLOAT8),
            MLAPrefillWorkload(heads, heads, NOPE + ROTARY, prefill, prefill),
        ]
    return [
        *works,
        MLADecodeWorkload(MLA_HEADS[0], 1, LATENT + ROTARY, 8 * context, 1),
        MLAPrefillWorkload(MLA_HEADS[0], MLA_HEADS[0], NOPE + ROTARY, 4 * prefill, 4 * prefill),
    ]
