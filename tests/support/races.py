"""Made-up rows of the CPU benchmark, on a machine of 10 GB/s and 100 GFLOPS."""

from kvplug_bench.cpu.race import Race
from kvplug_bench.cpu.workload import CpuWorkload

LAST_LEVEL_CACHE = 32 * 2**20
LARGE, SMALL = 32768, 512


def made_up(kind="decode", cache="float32", context=LARGE, speedup=None, baseline=None, memory=0.1, fma=0.1, **rest):
    """`memory` and `fma` are its shares of the limits."""
    queries, streams = {"decode": 1, "drafts": 8}.get(kind, context), kind in ("decode", "drafts")
    return Race(
        rest.get("work") or CpuWorkload(32, 8, 128, context, queries, rest.get("batch", 1), cache, kind),
        threads=rest.get("threads", 1),
        rounds=3,
        milliseconds={"kvplug": 2.0} | ({"torch SDPA": 2 * speedup} if speedup else {}),
        fastest_peer="torch SDPA" if speedup else None,
        speedup=speedup,
        speedup_range=[0.9 * speedup, 1.1 * speedup] if speedup else None,
        over_baseline=baseline,
        gigaflops=100 * fma,
        peak_gigaflops=100,
        gigabytes_per_second=10 * memory if streams else None,
        memory_gigabytes_per_second=10 if streams else None,
    )
