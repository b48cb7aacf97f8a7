"""The files of a checkpoint, in a folder or on the Hugging Face hub, seen without downloading its weights."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from kvplug.errors import KvplugError, first_line
from kvplug.files import DISK_FULL
from kvplug_export.io.checkpoint_files import CheckpointFiles

HUB_TIMEOUT = 10  # seconds
CONFIGS = ("config.json", "adapter_config.json")  # a snapshot in the cache has one of them


class CheckpointListing:
    """Lists the files of the folder or hub id `name`. If the hub does not answer, those in its cache are all we see."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._on_hub = {} if Path(name).is_dir() else _list_hub_files(name)
        # Whether `names` is complete, so that a file that is not among them does not exist.
        self.is_listed = Path(name).is_dir() or bool(self._on_hub)

    def names(self) -> list[str]:
        """Return the names of the files at the top of the checkpoint."""
        folder = local_folder(self.name, *CONFIGS)
        try:
            on_disk = {path.name for path in folder.iterdir() if path.is_file()} if folder else set()
        except OSError as error:
            raise KvplugError(f"{folder} cannot be read: {error.strerror}.") from error
        return sorted(on_disk | {file for file in self._on_hub if "/" not in file})

    def has(self, file: str) -> bool:
        return file in self._on_hub or self.on_disk(file) is not None

    def on_disk(self, file: str) -> Path | None:
        """Return the file's path, unless it is missing or yet to be downloaded."""
        folder = local_folder(self.name, *CONFIGS)
        return folder / file if folder and (folder / file).is_file() else None

    def download(self, file: str) -> Path:
        """Return the file's path, downloading it if need be."""
        try:
            return self.on_disk(file) or Path(huggingface_hub.hf_hub_download(self.name, file))
        except Exception as error:  # the hub's errors have no common base
            reason = first_line(error)
            if _is_disk_full(error):
                cache = huggingface_hub.constants.HF_HUB_CACHE
                reason = f"the disk of {cache} is full. Free some space, or set HF_HOME to another folder."
            raise KvplugError(f"{file} of {self.name} cannot be downloaded: {reason}") from error

    def download_bytes(self, file: str) -> int:
        return 0 if self.on_disk(file) else self._on_hub.get(file, 0)

    def refresh(self, file: str) -> None:
        """Move the hub's cache on to the latest revision, by asking for a small file of it."""
        if file in self._on_hub:
            with suppress(Exception):  # the cached revision stays
                huggingface_hub.hf_hub_download(self.name, file)

    def read_json(self, file: str) -> dict[str, Any]:
        """Read a small file that holds a JSON object, downloading it if need be."""
        path = self.download(file)
        return CheckpointFiles(path.parent).json(path.name)


def local_folder(name: str, *files: str) -> Path | None:
    """Return the folder `name`, or else the cached snapshot of that hub id, if it has one of the files."""
    if name and Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # neither a folder nor an id
        for file in files:
            if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file), str):
                return Path(path).parent
    return None


def _list_hub_files(name: str) -> dict[str, int]:
    """Return the size of each file."""
    try:
        files = huggingface_hub.model_info(name, timeout=HUB_TIMEOUT, files_metadata=True).siblings
        return {file.rfilename: file.size or 0 for file in files}
    except Exception:  # offline, or no such model: loading its configuration will say which
        return {}


def _is_disk_full(error: Exception) -> bool:
    """The hub's downloader in Rust gives the system's message, without its number."""
    return any(os.strerror(number) in str(error) for number in DISK_FULL)
