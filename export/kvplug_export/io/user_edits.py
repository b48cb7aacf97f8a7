"""Keeping what a user changed in a model folder when a new export replaces it."""

import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import (
    EDITABLE,
    MANIFEST,
    TOKENIZER,
    changed_files,
    checksum,
    read_manifest,
    written_files,
)


def keep_edits(old: Path, new: Path) -> list[str]:
    """Copy the user's versions of the text files from the folder `old` into `new`. Return what to tell the user.

    An edited template or generation config stays in use if the new export has the one that the edit started from. Any
    other version could be wrong for the new model, so it gets another name.
    """
    checksums, changed = _changes(old)
    written = written_files(old)
    notices = []
    for name in changed:
        if not (name in written or (new / name).exists()):
            continue  # it stays where it is, as any file of the user's does
        exported = checksum(new / name) if (new / name).exists() else None
        if checksum(old / name) == exported:
            continue
        if name in EDITABLE and exported is not None and exported == checksums.get(name):
            shutil.copyfile(old / name, new / name)
            notices.append(f"Your edit of {old / name} is kept. Delete the file and export again to undo it.")
        else:
            aside = _unused_name(old, name)
            shutil.copyfile(old / name, new / aside)
            notices.append(f"The earlier {name} differs from the new export's. It is kept as {old / aside}.")
    return notices


def _changes(folder: Path) -> tuple[Mapping[str, str], list[str]]:
    """Return the folder's checksums, and the text files that were edited. Without checksums, any may have been."""
    try:
        manifest = read_manifest(folder)
    except KvplugError:  # a new export is how a damaged manifest is mended
        return {}, [name for name in (*EDITABLE, TOKENIZER) if (folder / name).is_file()]
    return manifest.checksums, changed_files(folder, manifest, (*EDITABLE, TOKENIZER, MANIFEST))


def _unused_name(folder: Path, name: str) -> str:
    names = (f"{name}.{number}.bak" for number in count(1))
    return next(name for name in names if not (folder / name).exists())
