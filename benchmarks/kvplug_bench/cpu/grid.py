"""Which steps are timed on the CPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug.memory import physical_bytes
from kvplug_bench.cpu.workload import CACHE_TYPES, AnyWorkload, CpuWorkload, LatentWorkload
from kvplug_bench.workload import CONTEXT, DRAFT_TOKENS, PREFILL, SHAPES

PARTS = ("decode", "drafts", "prefill", "write", "mla", "pool", "recurrent")
LAYOUTS = 3  # of a float32 cache, that one comparison holds at once


@dataclass(frozen=True)
class Grid:
    """The axes of the workloads. The defaults are those of a quick run."""

    parts: Sequence[str] = ("decode", "prefill", "mla", "pool")
    shapes: Sequence[tuple[int, int, int]] = SHAPES
    batches: Sequence[int] = (1,)
    contexts: Sequence[int] = (CONTEXT,)
    prefills: Sequence[int] = (PREFILL,)
    caches: Sequence[str] = ("float32",)
    prefill_caches: Sequence[str] = ("float32",)
    threads: Sequence[int] = (1,)
    seconds: float = math.inf  # after which a workload may take no more rounds
    max_bytes: int = physical_bytes()

    @property
    def middle_context(self) -> int:
        return self.contexts[len(self.contexts) // 2]

    def decodes(self) -> Iterator[CpuWorkload]:
        for shape, batch, context, cache in product(self.shapes, self.batches, self.contexts, self.caches):
            yield CpuWorkload(*shape, context, 1, batch, cache)

    def workloads(self) -> Iterator[AnyWorkload]:
        """Yield the steps of the chosen parts. All but decode are timed at fewer sizes."""
        context = self.middle_context
        if "decode" in self.parts:
            yield from self.decodes()
        if "drafts" in self.parts:
            for work in self.decodes():
                if (work.batch, work.context) == (self.batches[0], context):
                    yield replace(work, kind="drafts", queries=DRAFT_TOKENS, context=max(context, DRAFT_TOKENS))
        if "prefill" in self.parts:
            for shape, tokens, cache in product(self.shapes, self.prefills, self.prefill_caches):
                yield CpuWorkload(*shape, tokens, tokens, 1, cache, "prefill")
        if "write" in self.parts:
            # The query's heads play no part.
            query_heads = {(kv_heads, size): heads for heads, kv_heads, size in self.shapes}
            tokens = self.prefills[-1]
            for ((kv_heads, size), heads), cache in product(query_heads.items(), self.caches):
                yield CpuWorkload(heads, kv_heads, size, tokens, tokens, 1, cache, "write")
        if "mla" in self.parts:
            yield LatentWorkload(context, 1)
            for tokens, cache in product(self.prefills, self.prefill_caches):
                if cache in ("float32", "bfloat16"):
                    yield LatentWorkload(tokens, tokens, cache=cache)


WHOLE_GRID = Grid(
    PARTS,
    shapes=((9, 3, 64), (32, 8, 128), (28, 4, 128), (32, 32, 128)),
    batches=(1, 16),
    contexts=(512, CONTEXT, 32768),
    prefills=(512, PREFILL),
    caches=tuple(CACHE_TYPES),
    prefill_caches=("float32", "bfloat16"),
    seconds=0.25,
    max_bytes=min(10 * 2**30, physical_bytes() // 2),
)


def chosen_grid(
    whole: bool,
    parts: Sequence[str] | None,
    shapes: Sequence[tuple[int, int, int]] | None,
    batches: Sequence[int] | None,
    context: int | None,
    prefill: int | None,
    caches: Sequence[str] | None,
    threads: int | None,
) -> Grid:
    """Return the whole grid or the quick one, with each axis that is given in place of its own."""
    for option, names, known in (("--part", parts, PARTS), ("--cache", caches, CACHE_TYPES)):
        if unknown := [name for name in names or () if name not in known]:
            raise KvplugError(f"{option} is '{unknown[0]}', but must be one of {', '.join(known)}.")
    grid = WHOLE_GRID if whole else Grid()
    default_threads = [1, core_count()] if whole else [core_count()]
    axes: dict[str, Any] = {
        "parts": parts or [part for part in grid.parts if part not in ("mla", "recurrent") or not shapes],
        "shapes": shapes,
        "batches": batches,
        "contexts": [context] if context else None,
        "prefills": [prefill] if prefill else None,
        "caches": caches,
        "prefill_caches": caches,
        "threads": [threads] if threads else default_threads,
    }
    axes = {name: tuple(dict.fromkeys(values)) for name, values in axes.items() if values}
    return replace(grid, **axes)


def needed_bytes(work: AnyWorkload) -> int:
    return LAYOUTS * replace(work, cache="float32").cache_bytes
