"""The CPU benchmark's measurements: which implementations meet on each kind of workload."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from kvplug.errors import KvplugError
from kvplug_bench.clocks import host_clock, warm_loop
from kvplug_bench.cpu import ours
from kvplug_bench.cpu.compare import SECOND_TRIAL_FACTOR, Peers, Settings, compare, within
from kvplug_bench.cpu.step_data import LatentPrompt, StepData, stored
from kvplug_bench.cpu.workload import AnyWorkload, CpuWorkload, LatentWorkload
from kvplug_bench.harness import OURS, Implementation, Result, measure
from kvplug_bench.machine import resident_bytes, rotated_bytes
from kvplug_bench.peers.cpu import attention_peers, memcpy
from kvplug_bench.peers.ggml import Ggml
from kvplug_bench.workload import BLOCK_SIZE

MAX_COPIES = 128
LARGE_POOL_BYTES = 2**30
POOL_STEPS = 50  # in a run


class Suite:
    """Times a workload once for each of the settings, on the same data."""

    def __init__(self, settings: Sequence[Settings], ggml: Ggml | None = None) -> None:
        self._settings = settings
        self._ggml = ggml
        self._baseline: StepData | None = None  # the narrow types of one step share it
        self._slow_peers: dict[object, set[str]] = {}

    def run(self, work: AnyWorkload) -> Iterator[Result]:
        if isinstance(work, LatentWorkload):
            return self._mla_layer(work) if work.kind == "layer" else self._mla_prefill(work)
        return self._cache_write(work) if work.kind == "write" else self._attention(work)

    def _attention(self, work: CpuWorkload) -> Iterator[Result]:
        data = replace(_step_data(work), has_peers=work.kind != "drafts" and work.cache != "fp8")
        if not (self._baseline and self._baseline.work == work.baseline):
            self._baseline = _step_data(work.baseline) if work.baseline else None
        for settings in self._settings:
            peers = attention_peers(data.dense, settings.threads, self._ggml) if data.has_peers else {}
            baseline = ours.attention(self._baseline, settings.threads) if self._baseline else None
            yield self._compare(work, ours.attention(data, settings.threads), peers, settings, baseline)

    def _cache_write(self, work: CpuWorkload) -> Iterator[Result]:
        data = StepData(work, _copies(replace(work, cache="float32")))  # memcpy writes float32
        for settings in self._settings:
            peers = {"memcpy": partial(memcpy, data, settings.threads)}
            result = compare(work, ours.cache_write(data, settings.threads), peers, settings)
            for cache, rows in zip(data.paged, data.new_rows, strict=True):
                written = cache[-1].reshape(-1, *rows.shape[1:])[data.blocks[1]]
                if written.tobytes() != stored(rows, cache.dtype).tobytes():
                    raise KvplugError(f"The cache does not hold what was written, in {work.title}.")
            yield result

    def _mla_prefill(self, work: LatentWorkload) -> Iterator[Result]:
        prompt = LatentPrompt(work)
        for settings in self._settings:
            peers = attention_peers(prompt.dense, settings.threads, self._ggml)
            yield self._compare(work, ours.mla_prefill(prompt, settings.threads), peers, settings)

    def _mla_layer(self, work: LatentWorkload) -> Iterator[Result]:
        # Both need transformers, which is optional.
        from kvplug_bench.cpu.mla_layer import exported_layer
        from kvplug_bench.peers.deepseek import DeepseekLayer

        layer = DeepseekLayer(work)
        for settings in self._settings:
            peers = {"transformers": partial(layer.decode_step, settings.threads)}
            yield compare(work, exported_layer(layer, _copies(work), settings.threads), peers, settings)

    def _compare(
        self,
        work: AnyWorkload,
        implementation: Implementation,
        peers: Peers,
        settings: Settings,
        baseline: Implementation | None = None,
    ) -> Result:
        """Time kvplug beside its peers.

        A costly step, where a run can take seconds, skips the peers that were slow on shorter ones.
        """
        series = replace(work, context=0, queries=0), settings.threads
        is_costly = work.kind == "prefill" or work.cache_bytes > rotated_bytes()
        skipped = self._slow_peers.get(series, set()) if is_costly else set()
        peers = {name: create for name, create in peers.items() if name not in skipped}
        result = compare(work, implementation, peers, settings, baseline)
        times = {name: time for name, time in result["milliseconds"].items() if name != OURS}
        self._slow_peers[series] = skipped | (times.keys() - within(SECOND_TRIAL_FACTOR, times))
        return result


def _copies(work: AnyWorkload) -> int:
    return min(-(-rotated_bytes() // work.cache_bytes), MAX_COPIES)


def _step_data(work: CpuWorkload) -> StepData:
    return StepData(work, 1 if work.kind == "prefill" else _copies(work))


def pool_costs(work: CpuWorkload, settings: Settings) -> list[Result]:
    """Time the same decode step in a block pool that just holds it, and in a much larger one."""
    block_bytes = work.cache_bytes // (work.batch * work.context) * BLOCK_SIZE
    loops = {}
    results = {}
    for name, spare_blocks in {"small": 0, "large": LARGE_POOL_BYTES // block_bytes}.items():
        loops[name] = warm_loop(ours.attention(StepData(work, 1, spare_blocks), settings.threads).run, POOL_STEPS)
        before = resident_bytes()
        loops[name].run()
        results[name] = {
            "pool_megabytes": (work.cache_bytes + spare_blocks * block_bytes) / 1e6,
            "extra_megabytes": (resident_bytes() - before) / 1e6 if before else None,
        }
    milliseconds = measure(loops, settings.rounds, host_clock).medians(1e3)
    return [result | {"milliseconds": milliseconds[name]} for name, result in results.items()]
