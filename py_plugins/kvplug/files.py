"""Files that appear whole or not at all, and the folder where kvplug keeps its own."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.scratch import remove_abandoned, scratch_folder

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def cache_folder() -> Path:
    if chosen := os.environ.get("KVPLUG_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvplug")


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a path to write. It becomes `target` if the block ends well."""
    target = _file_target(target)
    with staging(target) as staged:
        yield staged
        flush(staged)
        staged.replace(target)


def check_writable(target: Path | None) -> None:
    """Fail before the work that would fill the file, and not after it."""
    if target:
        with staging(_file_target(target)):
            pass


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """Yield a scratch path beside the target, since only a rename within one file system is atomic."""
    with _naming_write_errors(str(target), "write somewhere else"):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(target)  # a killed build leaves its own inside the model folder
        with scratch_folder(target.parent) as folder:
            yield folder / target.name


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a scratch folder in the system's temporary folder."""
    parent = Path(tempfile.gettempdir())
    with _naming_write_errors(f"in {parent}", "set TMPDIR to another folder"), scratch_folder(parent) as folder:
        yield folder


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def _naming_write_errors(place: str, alternative: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = f". Free some space on that disk, or {alternative}." if error.errno in DISK_FULL else ""
        raise KvplugError(f"Cannot write {place}: {error.strerror or error}{remedy}") from error


def _file_target(target: Path) -> Path:
    if target.is_dir():
        raise KvplugError(f"{target} is a folder, but the output is a file.")
    return target.resolve()
