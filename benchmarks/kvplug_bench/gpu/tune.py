"""`bench --tune`: a sweep for each subject of the benchmark's workloads, whose winners are stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kvplug.cuda import driver, tuning
from kvplug.cuda.plans.tiling import tile_height
from kvplug.cuda.tuning import Subject
from kvplug.dtypes import BFLOAT16, FLOAT16
from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug_bench.gpu.report import ORDINAL
from kvplug_bench.gpu.sweep import Result, Sweep
from kvplug_bench.gpu.workload import BatchWorkload
from kvplug_cli.text import print_table, printable


@dataclass(frozen=True)
class TuningReport:
    card: str
    store: Path
    results: list[Result] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # subjects whose default was wrong or did not run

    @property
    def passed(self) -> bool:
        return not (self.failures or any(result.rejected for result in self.results))

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "store": str(self.store), "passed": self.passed}

    def print(self) -> None:
        print(printable(f"{self.card}. Speed of the best choice over the default (lowest-highest round)"))
        rows = [["", "tried", "best", "speed", ""]]
        for result in self.results:
            speed = "{:.2f}x ({:.2f}-{:.2f})".format(result.speedup, *result.speedup_range)
            rows.append([result.subject, str(result.tried), result.best, speed, "stored" * result.stored])
        print_table(rows)
        rejected = {f"{each.subject}, {name}": why for each in self.results for name, why in each.rejected.items()}
        for name, reason in (self.failures | rejected).items():
            print(printable(f"FAILED {name}: {reason}"))
        stored = sum(result.stored for result in self.results)
        print(printable(f"{stored} stored in {self.store}. New processes use them, and engines once built again."))


def tune_card(
    progress: Callable[[str], object], matching: str, works: Sequence[BatchWorkload], rounds: int
) -> TuningReport:
    # The sweep is of the kernels that every card runs.
    device, card = replace(driver.device_facts(ORDINAL), hopper=False), driver.device_name(ORDINAL)
    subjects: dict[Subject, list[BatchWorkload]] = {}
    for work in _in_both_types(works):
        subject = Subject(work.variant, tile_height(work.queries * work.heads // work.kv_heads))
        if work.variant.uses_tensor_cores and matching in subject.key:
            subjects.setdefault(subject, []).append(work)
    if not subjects:
        named = f" and '{matching}' in its name" if matching else ""
        raise KvplugError(f"There is nothing to tune: no workload has a head size that tensor cores take{named}.")

    report = TuningReport(card, tuning.store_path(device, card))
    check_writable(report.store)
    with driver.on_device(ORDINAL):
        # Each is stored as it ends, so an interrupted run keeps what it has found, and lets go of its data.
        for subject in [*subjects]:
            progress(f"Tuning {subject.key}")
            try:
                result = Sweep(subject, subjects.pop(subject), device, ORDINAL).run(rounds)
            except KvplugError as error:
                report.failures[subject.key] = str(error)
                continue
            report.results.append(result)
            tuning.update_store(report.store, device, {subject: result.best if result.stored else None})
    return report


def _in_both_types(works: Sequence[BatchWorkload]) -> Iterator[BatchWorkload]:
    for dtype in (FLOAT16, BFLOAT16):
        for work in dict.fromkeys(works):
            yield replace(work, activation=dtype, cache=dtype if work.cache == work.activation else work.cache)
