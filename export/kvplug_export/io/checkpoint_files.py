"""Reading the text and JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug_export.io.external_data import check_not_pointer

Fields = dict[str, Any]


class CheckpointFiles:
    """The files of some folders, of which the first that has a file counts. A file that none has reads as empty."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def find(self, name: str) -> Path | None:
        for path in (folder / name for folder in self._folders):
            if path.is_file():
                check_not_pointer(path)
                return path
            if path.is_symlink():
                raise KvplugError(f"{path} is a link to a file that is missing.")
        return None

    def matching(self, pattern: str) -> list[Path]:
        return [path for folder in self._folders for path in sorted(folder.glob(pattern))]

    def text(self, name: str) -> str:
        if (path := self.find(name)) is None:
            return ""
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.unreadable(name, error) from None

    def json(self, name: str) -> Fields:
        if self.find(name) is None:
            return {}
        try:
            fields = json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise self.unreadable(name, error) from None
        if not isinstance(fields, dict):
            raise self.unreadable(name, "it is not a JSON object.")
        return fields

    def unreadable(self, name: str, reason: object) -> KvplugError:
        return KvplugError(f"{self.find(name)} cannot be read: {reason}")


def section(fields: Fields, name: str) -> Fields:
    found = fields.get(name)
    return found if isinstance(found, dict) else {}


def integers(fields: Fields, name: str) -> list[int]:
    """Read a field that is an integer, a list of them, or not set."""
    found = fields.get(name)
    if found is None:
        return []
    numbers = found if isinstance(found, list) else [found]
    if any(type(number) is not int for number in numbers):
        raise KvplugError(f"{name} is {found!r} in the model's configuration, but must be an integer.")
    return numbers
