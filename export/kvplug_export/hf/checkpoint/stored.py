"""The tensors that a checkpoint's weight files hold, listed from their headers and read by mapping the files."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import huggingface_hub
import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from kvplug.errors import KvplugError, first_line
from kvplug_export.hf.checkpoint.lazy import ALL, LazyTensor, Tensors
from kvplug_export.hf.files import CheckpointListing
from kvplug_export.io.external_data import check_not_pointer

# In the order in which transformers looks for them.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".npz")
HUB_REQUESTS = 8  # at a time
# A type that is not here can be listed but not read, so it is taken for what it is stored as: bytes.
TYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}


class WeightFile:
    """One file of tensors, which may be yet to be downloaded."""

    def __init__(self, files: CheckpointListing, name: str) -> None:
        self._files = files
        self.name = name
        self._path = files.on_disk(name)
        self._is_pickle = not name.endswith(".safetensors")

    def tensors(self) -> Tensors | None:
        """List its tensors, or return None if that takes the download."""
        path = self._path
        if path is None:
            return self._on_hub() if self._files.has(self.name) and not self._is_pickle else None
        check_not_pointer(path)
        try:
            return self._in_pickle(path) if self._is_pickle else self._in_safetensors(path)
        except UnpicklingError as error:  # torch's own message advises running it
            reason = f"{self.name} is damaged, or a pickle that holds more than tensors."
            raise unloadable(self._files, reason) from error
        except Exception as error:  # torch raises several kinds for a short file
            reason = f"{self.name} is truncated or damaged ({first_line(error)}). Download or copy it again."
            raise unloadable(self._files, reason) from error

    def view(self, tensor: str) -> torch.Tensor:
        found: torch.Tensor = self._mapped[tensor] if self._is_pickle else self._mapped.get_tensor(tensor)
        return found.detach()

    @cached_property
    def _mapped(self) -> Any:
        assert self._path is not None, "the checkpoint must be downloaded first"
        if self._is_pickle:
            return load_state_dict(self._path, weights_only=True, disable_mmap=False)
        return safe_open(self._path, "pt")

    def _in_safetensors(self, path: Path) -> Tensors:
        with safe_open(path, "pt") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            return {name: self._tensor(name, part.get_shape(), part.get_dtype()) for name, part in slices.items()}

    def _in_pickle(self, path: Path) -> Tensors:
        entries = load_state_dict(path, map_location="meta", weights_only=True)
        return {
            name: StoredTensor(self, name, tuple(tensor.shape), tensor.dtype)
            for name, tensor in entries.items()
            if torch.is_tensor(tensor)
        }

    def _on_hub(self) -> Tensors | None:
        try:
            headers = huggingface_hub.parse_safetensors_file_metadata(self._files.name, self.name).tensors
        except Exception:  # the file is read again once it has been downloaded
            return None
        return {name: self._tensor(name, header.shape, header.dtype) for name, header in headers.items()}

    def _tensor(self, name: str, shape: list[int], dtype: str) -> "StoredTensor":
        return StoredTensor(self, name, tuple(shape), TYPES.get(dtype, torch.uint8))


class StoredTensor(LazyTensor):
    """A tensor as its file holds it."""

    def __init__(self, file: WeightFile, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._file = file
        self._name = name
        self.shape = shape
        self.dtype = dtype
        self.stored_bytes = math.prod(shape) * dtype.itemsize

    def read(self, rows: slice = ALL) -> torch.Tensor:
        whole = self._file.view(self._name)
        return whole if rows == ALL else whole[rows]


class WeightFiles:
    """The first of the `entries` that a checkpoint has: one file, or an index with its shards."""

    def __init__(self, files: CheckpointListing, entries: tuple[str, ...]) -> None:
        self._files = files
        self._entries = entries

    def names(self) -> list[str]:
        """Return the names of the tensors, if an index gives them."""
        return list(self._index(self._entry()))

    def tensors(self) -> Tensors | None:
        """List the tensors, or return None if that takes the download. A missing or damaged file is refused."""
        shards = self._shards()
        with ThreadPoolExecutor(HUB_REQUESTS) as pool:
            listed = list(pool.map(lambda shard: WeightFile(self._files, shard).tensors(), shards))
        if not shards or None in listed:
            return None
        return {name: tensor for shard in listed if shard for name, tensor in shard.items()}

    def download_bytes(self) -> int:
        return sum(map(self._files.download_bytes, self._shards()))

    def download(self) -> Tensors:
        """Fetch the files that are not here yet, and list their tensors."""
        if self._entry() is None:
            self._download_entry()
        with ThreadPoolExecutor(HUB_REQUESTS) as pool:
            list(pool.map(self._files.download, self._shards()))
        tensors = self.tensors()
        assert tensors is not None
        return tensors

    def _download_entry(self) -> None:
        """Ask for each file in turn, since the hub gave no list of them."""
        errors = []
        for entry in self._entries:
            try:
                self._files.download(entry)
            except KvplugError as error:
                errors.append(error)
            else:
                return
        raise errors[0]

    def _shards(self) -> list[str]:
        entry = self._entry()
        if entry is None:
            return []
        shards = sorted(set(self._index(entry).values())) or [entry]
        absent = [shard for shard in shards if not self._files.has(shard)]
        if absent and self._files.is_listed:
            reason = f"it lacks {len(absent)} of the {len(shards)} shards in {entry}, such as {absent[0]}."
            raise unloadable(self._files, reason)
        return shards

    def _entry(self) -> str | None:
        files = self._files
        entry = next(filter(files.has, self._entries), None)
        # transformers would take the single file, which is often left from an earlier save.
        if entry and files.has(index := f"{entry}.index.json"):
            shards = set(self._index(index).values()) - {entry}
            if any(map(files.has, shards)):
                raise unloadable(files, f"it has both {entry} and the shards of {index}. Remove one or the other.")
        if entry is None and files.is_listed:
            *first, last = self._entries
            reason = f"it has no {', '.join(first)} or {last}." if first else f"it has no {last}."
            if others := [file for file in files.names() if file.endswith(WEIGHT_SUFFIXES)]:
                reason += f" transformers does not read {others[0]} without one."
            raise unloadable(files, reason)
        return entry

    def _index(self, entry: str | None) -> dict[str, str]:
        """Return the shard of each tensor, if `entry` is an index."""
        if entry is None or not entry.endswith(".index.json"):
            return {}
        index = self._files.read_json(entry).get("weight_map")
        if not (index and isinstance(index, dict) and all(isinstance(shard, str) for shard in index.values())):
            raise unloadable(self._files, f"{entry} has no weight_map from tensors to files.")
        return index


def unloadable(files: CheckpointListing, reason: str) -> KvplugError:
    return KvplugError(f"The weights of {files.name} cannot be loaded: {reason}")
