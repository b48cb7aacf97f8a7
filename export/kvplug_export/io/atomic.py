"""Folders that appear whole or not at all."""

import ctypes
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.files import flush, staging
from kvplug.model.folder import is_model_folder, written_files
from kvplug_export.io.user_edits import keep_edits

AT_FDCWD = -100
RENAME_EXCHANGE = 2


@contextmanager
def staged_folder(
    target: Path, kind: str = "an earlier export", is_kind: Callable[[Path], bool] = is_model_folder
) -> Iterator[Path]:
    """Yield an empty folder to fill. It becomes `target` if the block ends well, and inherits the user's files.

    An existing `target` must be empty or pass `is_kind`. `kind` says in words what that test looks for.
    """
    target = target.resolve()
    _check_replaceable(target, kind, is_kind)
    with staging(target) as staged:
        staged.mkdir()
        yield staged
        _check_replaceable(target, kind, is_kind)
        notices = keep_edits(target, staged)
        for path in staged.iterdir():
            flush(path)
        if not target.exists():
            staged.rename(target)
            return
        replaced = written_files(target) | {path.name for path in staged.iterdir()}
        shutil.copytree(
            target,
            staged,
            symlinks=True,
            ignore=lambda folder, _: replaced if Path(folder) == target else (),
            copy_function=_link_or_copy,
            dirs_exist_ok=True,
        )
        _exchange(staged, target)
    for notice in notices:
        warnings.warn(notice, stacklevel=1)


def _check_replaceable(target: Path, kind: str, is_kind: Callable[[Path], bool]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise KvplugError(f"{target} is a file, but the output is a folder.")
    if any(target.iterdir()) and not is_kind(target):
        raise KvplugError(f"{target} holds something other than {kind}, so it is left alone. Choose another output.")
    if target.is_mount() or Path.cwd().is_relative_to(target):
        raise KvplugError(
            f"The output is replaced as a whole, which cannot be done to {target}: it is a mount point or holds the "
            "current folder. Name a folder inside it."
        )


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _exchange(staged: Path, target: Path) -> None:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(AT_FDCWD, bytes(staged), AT_FDCWD, bytes(target), RENAME_EXCHANGE) == 0:
        return
    # Where the system cannot swap, the old folder steps aside for a moment.
    aside = staged.with_name(staged.name + ".old")
    try:
        target.rename(aside)
        staged.rename(target)
    finally:
        if not target.exists():
            aside.rename(target)
