"""The files of a checkpoint, in a folder or on the Hugging Face hub, seen without downloading its weights."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub

from kvplug.errors import KvplugError, first_line

HUB_TIMEOUT = 10  # seconds


class CheckpointListing:
    """Lists the files of the folder or hub id `name`. If the hub does not answer, those in its cache are all we see."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_folder = Path(name).is_dir()
        self._on_hub = set() if self._is_folder else _list_hub_files(name)

    @property
    def is_listed(self) -> bool:
        """Whether `names` is complete, so that a file that is not among them does not exist."""
        return self._is_folder or bool(self._on_hub)

    def names(self) -> list[str]:
        """Return the names of the files at the top of the checkpoint."""
        folder = self._folder()
        try:
            on_disk = {path.name for path in folder.iterdir() if path.is_file()} if folder else set()
        except OSError as error:
            raise KvplugError(f"{folder} cannot be read: {error.strerror}.") from error
        return sorted(on_disk | {file for file in self._on_hub if "/" not in file})

    def has(self, file: str) -> bool:
        return file in self._on_hub or self.on_disk(file) is not None

    def on_disk(self, file: str) -> Path | None:
        """Return the file's path, unless it is missing or yet to be downloaded."""
        folder = self._folder()
        return folder / file if folder and (folder / file).is_file() else None

    def read_json(self, file: str) -> dict[str, Any]:
        """Read a small file that holds a JSON object, downloading it if need be."""
        try:
            path = self.on_disk(file) or Path(huggingface_hub.hf_hub_download(self.name, file))
            content = json.loads(path.read_bytes())
        except Exception as error:  # the hub's errors have no common base
            raise KvplugError(f"{file} of {self.name} cannot be read: {first_line(error)}") from error
        if not isinstance(content, dict):
            raise KvplugError(f"{file} of {self.name} cannot be read: it is not a JSON object.")
        return content

    def _folder(self) -> Path | None:
        return Path(self.name) if self._is_folder else _cached_snapshot(self.name)


def _list_hub_files(name: str) -> set[str]:
    try:
        return {file.rfilename for file in huggingface_hub.model_info(name, timeout=HUB_TIMEOUT).siblings}
    except Exception:  # offline, or no such model: loading its configuration will say which
        return set()


def _cached_snapshot(name: str) -> Path | None:
    for file in ("config.json", "adapter_config.json"):
        try:
            path = huggingface_hub.try_to_load_from_cache(name, file)
        except ValueError:  # not an id
            return None
        if isinstance(path, str):
            return Path(path).parent
    return None
