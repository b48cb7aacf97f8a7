"""Finding the fastest tiles, stages and splits for one subject, over the workloads that take them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvplug.cuda.cubins import cubin
from kvplug.cuda.device import Device
from kvplug.cuda.memory import empty
from kvplug.cuda.plan import Kernel
from kvplug.cuda.plans.tiling import choices, choose_tiling
from kvplug.cuda.tuning import Subject
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug_bench.clocks import cuda_clock
from kvplug_bench.gpu import ours
from kvplug_bench.gpu.suite import copies_for
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Result, Timings, measure, summarise

MIN_GAIN = 1.02  # and the most that any one workload may lose
MIN_FINAL_ROUNDS = 7  # a candidate that is only as fast wins them all once in 128 times


class Sweep:
    def __init__(self, subject: Subject, works: Sequence[GpuWorkload], device: Device) -> None:
        self._subject = subject
        self._works = works
        self._device = device
        self._choices = choices(*subject, device)
        self._default = next(iter(self._choices))
        self._tried: set[str] = set()
        self._rejected: dict[str, str] = {}  # candidates that were wrong or did not run, with the reason

    def run(self, rounds: int) -> Result:
        """Find the best tiles and stages, and then their best split-K cost.

        The result's speedup is over the default, by geometric mean over the workloads.
        """
        shapes = [name for name, choice in self._choices.items() if choice.split_cost == 1]
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(_compile, [choose_tiling(*self._subject, self._tuned(name)).kernel for name in shapes]))
        warps = self._choices[self._best(shapes, rounds)].warps
        best = self._best([name for name, choice in self._choices.items() if choice.warps == warps], rounds)

        # The best of many timings is partly luck, so only new ones can show a gain.
        final = self._speedups([best], max(rounds, MIN_FINAL_ROUNDS)) if best != self._default else {}
        speedups = final.get(best, np.ones((1, 1)))
        by_round = _geometric_mean(speedups)
        wins = by_round.min() > 1 and np.median(by_round) >= MIN_GAIN and _loses_nowhere(speedups)
        return {
            "subject": self._subject.key,
            "default": self._default,
            "tried": len(self._tried),
            "best": best,
            **summarise(by_round),
            "stored": bool(wins),
            "rejected": self._rejected,
        }

    def _best(self, names: Sequence[str], rounds: int) -> str:
        speedups = {name: each for name, each in self._speedups(names, rounds).items() if _loses_nowhere(each)}
        return max(speedups, key=lambda name: float(np.median(_geometric_mean(speedups[name]))))

    def _speedups(self, names: Sequence[str], rounds: int) -> dict[str, Array]:
        """Return the speedups over the default, `[workloads, rounds]`, of the candidates that are right on all."""
        names = list(dict.fromkeys([self._default, *names]))
        self._tried.update(names)
        timings = [self._time(work, names, rounds) for work in self._works]
        return {
            name: np.array([np.divide(seconds[self._default], seconds[name]) for seconds in timings])
            for name in names
            if name not in self._rejected
        }

    def _time(self, work: GpuWorkload, names: Sequence[str], rounds: int) -> Timings:
        """Check the candidates on one workload, and time them. They share its memory, which is freed afterwards."""
        inputs = ours.attention_inputs(work, copies_for(work.cache_bytes))
        output = empty(work.output_shape, work.activation)
        timed = {}
        for name in names:
            if name in self._rejected:
                continue
            try:
                output.upload(np.full(output.shape, np.nan, output.dtype))  # or it would hold the last one's answer
                candidate = ours.attention(work, inputs, output, self._tuned(name))
                candidate.run()
                found = candidate.output()
                work.check(found)
                if name == self._default:  # which comes first
                    expected = found
                elif not work.agree(found, expected):
                    raise KvplugError("Its output differs from the default's.")
                timed[name] = candidate
            except KvplugError as error:
                if name == self._default:
                    raise KvplugError(f"{work.title}: {error}") from None
                self._rejected[name] = f"{work.title}: {error}".partition("\n")[0]
        return measure(timed, rounds, cuda_clock)

    def _tuned(self, name: str) -> Device:
        return replace(self._device, tuned=((self._subject.key, name),))


def _compile(kernel: Kernel) -> None:
    """Compile a kernel ahead of its launch, which is what reports a failure."""
    with suppress(KvplugError):
        cubin(kernel)


def _loses_nowhere(speedups: Array) -> bool:
    return bool(np.median(speedups, axis=1).min() >= 1 / MIN_GAIN)


def _geometric_mean(speedups: Array) -> Array:
    mean: Array = np.exp(np.log(speedups).mean(axis=0))
    return mean
