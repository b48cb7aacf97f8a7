"""`kvplug bench --tune`: sweep each kernel variant and tile height of the workloads, and store the winners."""

from collections.abc import Sequence
from dataclasses import replace

from kvplug.cuda import driver, tuning
from kvplug.cuda.plans.tiling import tile_height
from kvplug.dtypes import BFLOAT16, FLOAT16
from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug.testing.report import Progress, Report
from kvplug.testing.selftest import ORDINAL
from kvplug_bench.gpu.sweep import Sweep
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Result
from kvplug_bench.tables import speedup_cell


def tune_card(works: Sequence[GpuWorkload], rounds: int, matching: str, progress: Progress) -> Report:
    """Tune the subjects that have `matching` in their name. The report fails if any candidate was wrong."""
    # The sweep is of the kernels that every card runs.
    device = replace(driver.device_facts(ORDINAL), hopper=False)
    card = driver.device_name(ORDINAL)
    subjects = _group_by_subject(works, matching)
    store = tuning.store_path(device, card)
    check_writable(store)

    results = []
    failures = {}  # subjects whose default was wrong or did not run
    with driver.on_device(ORDINAL):
        # Each is stored as it ends, so an interrupted run keeps what it has found. Popping it frees its data.
        for subject in list(subjects):
            progress(f"Tuning {subject.key}")
            try:
                result = Sweep(subject, subjects.pop(subject), device).run(rounds)
            except KvplugError as error:
                failures[subject.key] = str(error)
                continue
            results.append(result)
            tuning.update_store(store, device, {subject: result["best"] if result["stored"] else None})

    rejected = {f"{each['subject']}, {name}": why for each in results for name, why in each["rejected"].items()}
    passed = not (failures or rejected)
    stored = sum(result["stored"] for result in results)
    return Report(
        {"card": card, "store": str(store), "results": results, "failures": failures, "passed": passed},
        [
            f"{card}. Speed of the best choice over the default (lowest-highest round)",
            [["", "tried", "best", "speed", ""], *map(_row, results)],
            *(f"FAILED {name}: {reason}" for name, reason in (failures | rejected).items()),
            f"{stored} stored in {store}. New processes use them, and engines once built again.",
        ],
        passed,
    )


def _group_by_subject(works: Sequence[GpuWorkload], matching: str) -> dict[tuning.Subject, list[GpuWorkload]]:
    """Return the workloads of each subject, in float16 and in bfloat16."""
    subjects: dict[tuning.Subject, list[GpuWorkload]] = {}
    for dtype in (FLOAT16, BFLOAT16):
        for work in dict.fromkeys(works):
            typed = replace(work, activation=dtype, cache=dtype if work.cache == work.activation else work.cache)
            subject = tuning.Subject(typed.variant, tile_height(typed.rows))
            if typed.variant.uses_tensor_cores and matching in subject.key:
                subjects.setdefault(subject, []).append(typed)
    if not subjects:
        named = f" and '{matching}' in its name" if matching else ""
        raise KvplugError(f"There is nothing to tune: no workload has a head size that tensor cores take{named}.")
    return subjects


def _row(result: Result) -> list[str]:
    speed = speedup_cell(result["speedup"], *result["speedup_range"])
    return [result["subject"], str(result["tried"]), result["best"], speed, "stored" if result["stored"] else ""]
