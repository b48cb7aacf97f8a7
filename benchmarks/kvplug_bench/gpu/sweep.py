"""Finding the fastest tiles, stages and splits for one subject, over the workloads that take them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kvplug.cuda.cubins import cubin
from kvplug.cuda.device import Device
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import DeviceView, empty
from kvplug.cuda.plan import WORKSPACE, Kernel
from kvplug.cuda.plans import planned
from kvplug.cuda.plans.tiling import choices, choose_tiling
from kvplug.cuda.tuning import Subject
from kvplug.dtypes import INT8, Array
from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug.ops.schema import TensorSpec
from kvplug_bench.gpu import ours
from kvplug_bench.gpu.suite import rotation
from kvplug_bench.gpu.timing import Contestant, captured, time_in_turns
from kvplug_bench.gpu.workload import BatchWorkload

LEAST_GAIN = 1.02  # and the most that any one workload may lose
FEWEST_FINAL_ROUNDS = 7  # an equal contestant wins them all once in 128 times


@dataclass(frozen=True)
class Result:
    subject: str
    default: str
    tried: int
    best: str
    # Over the default, by geometric mean over the workloads: the median of the final's rounds, and their range.
    speedup: float
    speedup_range: list[float]
    stored: bool
    rejected: dict[str, str]  # candidates that were wrong or did not run, with the reason


class Sweep:
    def __init__(self, subject: Subject, works: Sequence[BatchWorkload], device: Device, ordinal: int) -> None:
        self._subject, self._works, self._device, self._ordinal = subject, works, device, ordinal
        self._choices = choices(*subject, device)
        self._default = next(iter(self._choices))
        self._tried: set[str] = set()
        self._rejected: dict[str, str] = {}

    def run(self, rounds: int) -> Result:
        """Tiles and stages first, and then the splits of the best of them."""
        shapes = [name for name, choice in self._choices.items() if choice.split_cost == 1]
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(_compile, [choose_tiling(*self._subject, self._tuned(name)).kernel for name in shapes]))
        warps = self._choices[self._best(shapes, rounds)].warps
        best = self._best([name for name, choice in self._choices.items() if choice.warps == warps], rounds)

        # The best of many timings is partly luck, so only new ones can show a gain.
        final = self._speedups([best], max(rounds, FEWEST_FINAL_ROUNDS)) if best != self._default else {}
        speedups = final.get(best, np.ones((1, 1)))
        by_round = _geometric_mean(speedups)
        gain, spread = float(np.median(by_round)), [float(by_round.min()), float(by_round.max())]
        wins = spread[0] > 1 and gain >= LEAST_GAIN and _loses_nowhere(speedups)
        return Result(self._subject.key, self._default, len(self._tried), best, gain, spread, wins, self._rejected)

    def _best(self, names: Sequence[str], rounds: int) -> str:
        speedups = {name: each for name, each in self._speedups(names, rounds).items() if _loses_nowhere(each)}
        return max(speedups, key=lambda name: float(np.median(_geometric_mean(speedups[name]))))

    def _speedups(self, names: Sequence[str], rounds: int) -> dict[str, Array]:
        """Over the default, as `[workloads, rounds]`, of those that are right on every workload."""
        names = list(dict.fromkeys([self._default, *names]))
        self._tried.update(names)
        timings = [self._time(work, names, rounds) for work in self._works]
        return {
            name: np.array([seconds[self._default] / seconds[name] for seconds in timings])
            for name in names
            if name not in self._rejected
        }

    def _time(self, work: BatchWorkload, names: Sequence[str], rounds: int) -> dict[str, Array]:
        """One workload's memory is held at a time, and the contestants share it."""
        steps = ours.attention_steps(work, rotation(work.cache_bytes, self._ordinal))
        output, field, defaults_output = empty(work.output_shape, work.activation), {}, None
        for name in (name for name in names if name not in self._rejected):
            try:
                output.upload(np.full(output.shape, np.nan, output.dtype))  # or it would hold the last one's answer
                contestant = _contestant(work, steps, output, self._tuned(name))
                contestant.replay()
                work.check(found := contestant.output())
                defaults_output = found if defaults_output is None else defaults_output
                if not work.agree(found, defaults_output):
                    raise KvplugError("Its output differs from the default's.")
                field[name] = contestant
            except KvplugError as error:
                if name == self._default:
                    raise KvplugError(f"{work.title}: {error}") from None
                self._rejected[name] = f"{work.title}: {error}".partition("\n")[0]
        return time_in_turns(field, rounds)

    def _tuned(self, name: str) -> Device:
        return replace(self._device, tuned=((self._subject.key, name),))


def _contestant(
    work: BatchWorkload, steps: Sequence[Sequence[DeviceView]], output: DeviceView, device: Device
) -> Contestant:
    specs = tuple(TensorSpec(view.dtype, view.shape) for view in steps[0])
    call, plan = planned(work.variant.op, specs, tuple(work.attributes.items()), device)
    prepared, workspace = PreparedPlan(plan, [*call.inputs, "output", WORKSPACE]), empty((plan.workspace_bytes,), INT8)

    def run(step: Sequence[DeviceView], stream: int) -> None:
        prepared.launch([view.address for view in (*step, output, workspace)], stream)

    return captured([partial(run, step) for step in steps], output.download)


def _compile(kernel: Kernel) -> None:
    """Ahead of its launch, which is what reports a failure."""
    with suppress(KvplugError):
        cubin(kernel)


def _loses_nowhere(speedups: Array) -> bool:
    return bool(np.median(speedups, axis=1).min() >= 1 / LEAST_GAIN)


def _geometric_mean(speedups: Array) -> Array:
    mean: Array = np.exp(np.log(speedups).mean(axis=0))
    return mean
