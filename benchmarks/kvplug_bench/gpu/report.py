"""One report on a card: the self-test's cases, and then, if they pass, the timings."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import kvplug
from kvplug.cuda import driver
from kvplug.cuda.compiler import compiler_version
from kvplug.errors import KvplugError
from kvplug.machine import installed_version
from kvplug.testing.backends import OnGpu
from kvplug.testing.gpu_suite import gpu_suite
from kvplug.testing.suite import Outcome, run_cases
from kvplug_bench.cpu.workload import ROUNDS
from kvplug_bench.gpu.suite import OURS, Race, peak_gigabytes_per_second, races
from kvplug_bench.gpu.workload import BatchWorkload
from kvplug_cli.text import print_table, printable

ORDINAL = 0  # CUDA_VISIBLE_DEVICES chooses another card


@dataclass(frozen=True)
class Report:
    setting: dict[str, Any]
    selftest: Outcome
    races: list[Race]
    failed_races: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not (self.selftest.failures or self.failed_races)

    def as_json(self) -> dict[str, Any]:
        results = {"races": [*map(asdict, self.races)], "failed_races": self.failed_races}
        return {**self.setting, "passed": self.passed, "selftest": asdict(self.selftest), **results}

    def print(self) -> None:
        print(", ".join(f"{name}: {value or 'none'}" for name, value in self.setting.items() if name != "untested"))
        for name, reason in self.setting.get("untested", {}).items():
            print(printable(f"Not tested: {name}: {reason}"))
        print(printable(str(self.selftest)))
        for title, reason in self.failed_races.items():
            print(printable(f"FAILED {title}: {reason}"))
        if not self.races:
            return
        print("\nMedians in microseconds, and kvplug's speed over the fastest peer (lowest-highest round)")
        names = list(dict.fromkeys(name for race in self.races for name in race.microseconds))
        print_table([["", *names, "speed", f"{OURS}'s rate"], *(_row(race, names) for race in self.races)])
        for name, reason in dict.fromkeys(item for race in self.races for item in race.not_timed.items()):
            print(printable(f"Not timed: {name}: {reason}"))


def gpu_report(
    progress: Callable[[str], object], matching: str = "", works: Sequence[BatchWorkload] = (), rounds: int = ROUNDS
) -> Report:
    setting = _setting()
    with driver.on_device(ORDINAL):
        # Kernels that are not to be timed must not stop the timing of the others.
        switch = driver.hopper_switch()
        cases, untested = gpu_suite(OnGpu(ORDINAL), with_hopper=not works if switch is None else switch)
        report = Report(setting | {"untested": untested}, run_cases(cases, progress, matching), [])
        for title, race in races(works, ORDINAL, rounds).items() if works and report.passed else ():
            progress(f"Timing {title}")
            try:
                report.races.append(race())
            except KvplugError as error:
                report.failed_races[title] = str(error)
    return report


def _setting() -> dict[str, Any]:
    device, version = driver.device_facts(ORDINAL), driver.call("cuDriverGetVersion")
    try:
        nvrtc = compiler_version()
    except KvplugError:
        nvrtc = None
    return {
        "device": "cuda",
        "kvplug": kvplug.__version__,
        "card": driver.device_name(ORDINAL),
        "architecture": f"sm_{device.architecture}",
        "hopper": "on" if device.hopper else "off",
        "multiprocessors": device.multiprocessors,
        "peak_gigabytes_per_second": round(peak_gigabytes_per_second(ORDINAL)),
        "driver": f"CUDA {version // 1000}.{version % 1000 // 10}",
        "nvrtc": nvrtc,
        "torch": installed_version("torch"),
        "flashinfer": installed_version("flashinfer-python"),
    }


def _row(race: Race, names: Sequence[str]) -> list[str]:
    times = [f"{race.microseconds[name]:.1f}" if name in race.microseconds else "" for name in names]
    speed = (
        "{:.2f}x ({:.2f}-{:.2f})".format(race.speedup, *race.speedup_range)
        if race.speedup and race.speedup_range
        else ""
    )
    rate = f"{race.gigabytes_per_second:.0f} GB/s"
    if race.share_of_peak is not None:
        rate += f", {race.share_of_peak:.0%} of peak"
    return [race.title, *times, speed, rate + (f", {race.teraflops:.0f} TFLOPS" if race.teraflops else "")]
