"""Which steps are timed on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug.memory import physical_bytes
from kvplug_bench.cpu.workload import CACHE_TYPES, CONTEXT, PREFILL, SHAPES, CpuWorkload, LatentWorkload

PARTS = ("decode", "drafts", "prefill", "write", "mla", "pool")
DRAFT_TOKENS = 8
LAYOUTS = 3  # of a float32 cache, that a race holds at once


@dataclass(frozen=True)
class Grid:
    """The defaults are the quick run's."""

    parts: Sequence[str] = ("decode", "prefill", "mla", "pool")
    shapes: Sequence[tuple[int, int, int]] = SHAPES
    batches: Sequence[int] = (1,)
    contexts: Sequence[int] = (CONTEXT,)
    prefills: Sequence[int] = (PREFILL,)
    caches: Sequence[str] = ("float32",)
    prefill_caches: Sequence[str] = ("float32",)
    threads: Sequence[int] = (1,)
    race_seconds: float | None = None  # after which a race takes no more rounds
    most_bytes: int = physical_bytes()

    @property
    def middle_context(self) -> int:
        return self.contexts[len(self.contexts) // 2]

    def decodes(self) -> Iterator[CpuWorkload]:
        for shape, batch, context, cache in product(self.shapes, self.batches, self.contexts, self.caches):
            yield CpuWorkload(*shape, context, 1, batch, cache)

    def workloads(self) -> Iterator[CpuWorkload | LatentWorkload]:
        """What is not decode is timed at fewer sizes."""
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
            query_heads, tokens = {(kv_heads, size): heads for heads, kv_heads, size in self.shapes}, self.prefills[-1]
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
    race_seconds=0.25,
    most_bytes=min(10 * 2**30, physical_bytes() // 2),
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
    """The whole grid or the quick one, with each axis that is given in place of its own."""
    for option, names, known in (("--part", parts, PARTS), ("--cache", caches, CACHE_TYPES)):
        if unknown := [name for name in names or () if name not in known]:
            raise KvplugError(f"{option} is '{unknown[0]}', but must be one of {', '.join(known)}.")
    grid = WHOLE_GRID if whole else Grid()
    axes: dict[str, Any] = {
        "parts": parts or [part for part in grid.parts if part != "mla" or not shapes],
        "shapes": shapes,
        "batches": batches,
        "contexts": context and [context],
        "prefills": prefill and [prefill],
        "caches": caches,
        "prefill_caches": caches,
        "threads": [threads] if threads else [1, core_count()] if whole else [core_count()],
    }
    axes = {name: tuple(dict.fromkeys(values)) for name, values in axes.items() if values}
    return replace(grid, **axes)


def needed_bytes(work: CpuWorkload | LatentWorkload) -> int:
    return LAYOUTS * replace(work, cache="float32").cache_bytes
