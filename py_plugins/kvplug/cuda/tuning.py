"""The choices that tuning found faster than the planner's own: a file for each card and version of the kernels."""

import fcntl
import hashlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kvplug.cuda.compiler import sources
from kvplug.cuda.device import Device
from kvplug.cuda.plans.attention import OPERANDS
from kvplug.cuda.plans.tiling import TILE_ROWS, choices, tuning_key
from kvplug.cuda.plans.variant import Variant
from kvplug.files import cache_folder, staged_file, staging
from kvplug.ops.schema import CACHE

REMEDY = "Run `kvplug bench --device cuda --tune` again, or delete the file."


class TuningWarning(RuntimeWarning):
    """Stored tuning is not being used."""


class Subject(NamedTuple):
    """What one tuned choice applies to: a kernel variant and a tile height."""

    variant: Variant
    height: int

    @property
    def key(self) -> str:
        return tuning_key(self.variant, self.height)


class Store(NamedTuple):
    choices: dict[Subject, str]  # those that are fit for use
    faults: list[str]

    @property
    def tuned(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted((subject.key, name) for subject, name in self.choices.items()))


def store_path(device: Device, card: str) -> Path:
    """Return a GPU's tuning file. The count of multiprocessors tells a MIG slice from the whole GPU."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", card).strip("_")
    return _folder() / f"{name}-{device.multiprocessors}-sm_{device.architecture}-{_sources_digest()}.json"


def applied(device: Device, card: str) -> Device:
    """Return `device` with the choices that were tuned for this GPU."""
    return _with_store(device, store_path(device, card))


def with_each_store(device: Device) -> set[Device]:
    """Return `device` untuned, and with each tuning file of its architecture, since a host may have any of them."""
    paths = _listed(f"*-sm_{device.architecture}-{_sources_digest()}.json")
    return {replace(device, tuned=()), *(_with_store(device, path) for path in paths)}


def read_store(path: Path, device: Device) -> Store:
    """Read a tuning file. Whatever cannot be used is left out, and described in `faults`."""
    try:
        entries = json.loads(path.read_bytes())
        if not isinstance(entries, list):
            raise ValueError("it is not a list")
    except (FileNotFoundError, NotADirectoryError):
        stale = _listed(path.name.replace(_sources_digest(), "*"))
        return Store({}, [f"{old} was tuned for other kernels, and is ignored." for old in stale])
    except (OSError, ValueError, RecursionError) as error:
        return Store({}, [f"{path} cannot be read ({error}), and is ignored."])
    store = Store({}, [])
    for index, entry in enumerate(entries):
        if subject := _fitting_subject(entry, device):
            store.choices[subject] = entry["choice"]
        else:
            store.faults.append(f"Entry {index} of {path} is not a choice that fits this card, and is ignored.")
    return store


def update_store(path: Path, device: Device, winners: Mapping[Subject, str | None]) -> None:
    """Store the winners, where None stands for the default.

    Other subjects keep their choices, and faults are dropped.
    """
    with _locked(path), staged_file(path) as staged:
        merged = {**read_store(path, device).choices, **winners}
        entries = [
            {**asdict(subject.variant), "rows": subject.height, "choice": name}
            for subject, name in merged.items()
            if name
        ]
        staged.write_text(json.dumps(entries, indent=2, default=str) + "\n", encoding="utf-8")


def _with_store(device: Device, path: Path) -> Device:
    store = read_store(path, device)
    if store.faults:
        warnings.warn(f"{' '.join(store.faults)} {REMEDY}", TuningWarning, stacklevel=1)
    return replace(device, tuned=store.tuned)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock the tuning folder, because another process may be tuning other shapes on a GPU of the same kind."""
    with staging(path), path.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _fitting_subject(entry: Any, device: Device) -> Subject | None:
    try:
        fields = {**entry}
        types = {dtype.name: dtype for dtype in CACHE.dtypes}
        height, name = fields.pop("rows"), fields.pop("choice")
        variant = Variant(fields.pop("op"), types[fields.pop("activation")], types[fields.pop("cache")], **fields)
        # 64.0 would pass for 64 in the planner's caches, and then reach the compiler.
        if not all(type(size) is int and size >= 0 for size in (height, *fields.values())):
            return None
        is_tunable = variant.op in OPERANDS and variant.uses_tensor_cores and height in TILE_ROWS
        return Subject(variant, height) if is_tunable and name in choices(variant, height, device) else None
    except (KeyError, TypeError, StopIteration):  # the last if there is no tiling at all
        return None


def _folder() -> Path:
    return cache_folder() / "tuning"


def _listed(pattern: str) -> list[Path]:
    try:
        return sorted(_folder().glob(pattern))
    except OSError:
        return []


@cache
def _sources_digest() -> str:
    return hashlib.sha256(repr(sources()).encode()).hexdigest()[:16]
