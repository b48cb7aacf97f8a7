"""Keeping what a user changed in a model folder when a new export replaces it."""

import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import CHAT_TEMPLATE, EDITABLE, TOKENIZER, checksum, read_manifest, written_files


def keep_edits(old: Path, new: Path) -> list[str]:
    """Copy the user's versions of the text files from the folder `old` into `new`. Return what to tell the user.

    An edited template stays in use if the new export has the one that the edit started from. Any other version could
    be wrong for the new model, so it gets another name.
    """
    checksums = _stored_checksums(old)
    written = written_files(old)
    notices = []
    for name in (CHAT_TEMPLATE, TOKENIZER):
        if not (old / name).is_file() or not (name in written or (new / name).exists()):
            continue
        found = checksum(old / name)
        exported = checksum(new / name) if (new / name).exists() else None
        # Without a checksum an edit cannot be told. Earlier releases changed nearly every tokenizer themselves.
        is_ours = found == checksums[name] if name in checksums else name in written and name not in EDITABLE
        if is_ours or found == exported:
            continue
        if name in EDITABLE and exported is not None and exported == checksums.get(name):
            shutil.copyfile(old / name, new / name)
            notices.append(f"Your edit of {old / name} is kept. Delete the file and export again to undo it.")
        else:
            aside = _unused_name(old, name)
            shutil.copyfile(old / name, new / aside)
            notices.append(f"The earlier {name} differs from the new export's. It is kept as {old / aside}.")
    return notices


def _stored_checksums(folder: Path) -> Mapping[str, str]:
    try:
        return read_manifest(folder).checksums
    except KvplugError:  # a new export is how a damaged manifest is mended
        return {}


def _unused_name(folder: Path, name: str) -> str:
    names = (f"{name}.{number}.bak" for number in count(1))
    return next(name for name in names if not (folder / name).exists())
