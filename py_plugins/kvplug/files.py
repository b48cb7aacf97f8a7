"""Files that appear whole or not at all, and the folder where kvplug keeps its own."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvplug.errors import KvplugError


def cache_folder() -> Path:
    if chosen := os.environ.get("KVPLUG_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvplug")


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """A path to write. It becomes `target` if the block ends well."""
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
    """Beside the target, since only a rename within one file system is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kvplug-", dir=target.parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder, target.name)
    except OSError as error:
        raise KvplugError(f"Cannot write {target}: {error.strerror or error}") from error


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _file_target(target: Path) -> Path:
    if target.is_dir():
        raise KvplugError(f"{target} is a folder, but the output is a file.")
    return target.resolve()
