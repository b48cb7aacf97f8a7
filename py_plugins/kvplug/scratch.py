"""Scratch folders. The run that makes one removes it, and if that run is killed, a later one does.

A folder is in use for as long as a file in it is locked. The system drops the lock however its process ends.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvplug.signals import deferring_signals, unwinding_on_signals

PREFIX = ".kvplug-"
PATTERN = PREFIX + "[0-9a-f]" * 32
LOCK = ".kvplug-lock"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new private folder in `parent`, and remove it when the block ends, by SIGTERM or SIGHUP too."""
    remove_abandoned(parent)
    with unwinding_on_signals():
        cleanup = ExitStack()
        try:
            with deferring_signals():
                folder = _create_locked(parent, cleanup)
            yield folder
        finally:
            with deferring_signals():
                cleanup.close()


def remove_abandoned(parent: Path) -> None:
    """Remove this user's scratch folders in `parent` that no process holds."""
    for folder in parent.glob(PATTERN):
        with suppress(OSError):
            if folder.is_symlink() or folder.stat().st_uid != os.getuid() or _holds_displaced_output(folder):
                continue
            with (folder / LOCK).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # NFS keeps the folder for as long as the lock file is open


def _create_locked(parent: Path, cleanup: ExitStack) -> Path:
    """Create a folder and lock it. Until it is locked, another run can take it for abandoned: then make another."""
    while True:
        folder = parent / f"{PREFIX}{uuid.uuid4().hex}"
        folder.mkdir(mode=0o700)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(FileNotFoundError):
            lock = cleanup.enter_context((folder / LOCK).open("a"))
            with suppress(OSError):  # on a file system without locks, no other run can lock and remove it either
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / LOCK).exists():
                return folder


def _holds_displaced_output(folder: Path) -> bool:
    """Return whether a run was killed between the two renames of a swap. `X.old` is then the user's only copy."""
    return any(old.with_suffix("").exists() for old in folder.glob("*.old"))
