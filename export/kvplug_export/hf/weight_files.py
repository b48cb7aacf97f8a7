"""Listing the tensors that a checkpoint stores, from its index and the headers of its weight files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from kvplug.errors import KvplugError, first_line
from kvplug_export.hf.files import CheckpointListing
from kvplug_export.io.external_data import check_not_pointer

# In the order in which transformers looks for them.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".npz")
HUB_REQUESTS = 8  # at a time


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors or torch names it


# An index gives a tensor's name alone.
StoredTensors = dict[str, Header | None]


def stored_tensors(files: CheckpointListing, config: Any) -> StoredTensors | None:
    """Return every tensor that transformers would read, or None if their names cannot be had before the download.

    Raises KvplugError for a weight file that is missing or damaged.
    """
    entry = _entry_file(files, config)
    if entry is None:
        return None
    index = _read_index(files, entry) if entry.endswith(".index.json") else {}
    shards = sorted(set(index.values())) or [entry]
    absent = [shard for shard in shards if not files.has(shard)]
    if absent and files.is_listed:
        raise _unloadable(files, f"it lacks {len(absent)} of the {len(shards)} shards in {entry}, such as {absent[0]}.")
    with ThreadPoolExecutor(HUB_REQUESTS) as pool:
        headers = list(pool.map(lambda shard: _read_shard(files, shard), shards))
    if None in headers:
        return dict.fromkeys(index) or None
    return {name: header for shard in headers if shard for name, header in shard.items()}


def _entry_file(files: CheckpointListing, config: Any) -> str | None:
    named = getattr(config, "transformers_weights", None)
    wanted = [named] if named else ENTRY_FILES
    entry = next(filter(files.has, wanted), None)
    # transformers would take the single file, which is often left from an earlier save.
    if entry and files.has(index := f"{entry}.index.json"):
        shards = set(_read_index(files, index).values()) - {entry}
        if any(map(files.has, shards)):
            raise _unloadable(files, f"it has both {entry} and the shards of {index}. Remove one or the other.")
    if entry is None and files.is_listed:
        reason = f"it has no {', '.join(wanted[:-1])} or {wanted[-1]}." if wanted[1:] else f"it has no {named}."
        if others := [file for file in files.names() if file.endswith(WEIGHT_SUFFIXES)]:
            reason += f" transformers does not read {others[0]} without one."
        raise _unloadable(files, reason)
    return entry


def _read_index(files: CheckpointListing, file: str) -> dict[str, str]:
    """Return the shard of each tensor."""
    index = files.read_json(file).get("weight_map")
    if not (index and isinstance(index, dict) and all(isinstance(shard, str) for shard in index.values())):
        raise _unloadable(files, f"{file} has no weight_map from tensors to files.")
    return index


def _read_shard(files: CheckpointListing, shard: str) -> dict[str, Header] | None:
    path = files.on_disk(shard)
    if path is None:
        return _read_hub_header(files.name, shard) if files.has(shard) and shard.endswith(".safetensors") else None
    check_not_pointer(path)
    try:
        return _read_safetensors(path) if shard.endswith(".safetensors") else _read_pickle(path)
    except UnpicklingError as error:  # torch's own message advises running it
        raise _unloadable(files, f"{shard} is damaged, or a pickle that holds more than tensors.") from error
    except Exception as error:  # torch raises several kinds for a short file
        reason = f"{shard} is truncated or damaged ({first_line(error)}). Download or copy it again."
        raise _unloadable(files, reason) from error


def _read_safetensors(path: Path) -> dict[str, Header]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        slices = {name: file.get_slice(name) for name in names}
        return {name: Header(tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}


def _read_pickle(path: Path) -> dict[str, Header]:
    entries = load_state_dict(path, map_location="meta", weights_only=True)
    return {
        name: Header(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in entries.items()
        if torch.is_tensor(tensor)
    }


def _read_hub_header(name: str, shard: str) -> dict[str, Header] | None:
    try:
        tensors = huggingface_hub.parse_safetensors_file_metadata(name, shard).tensors
    except Exception:  # the file is read again once it has been downloaded
        return None
    return {tensor: Header(tuple(info.shape), info.dtype) for tensor, info in tensors.items()}


def _unloadable(files: CheckpointListing, reason: str) -> KvplugError:
    return KvplugError(f"The weights of {files.name} cannot be loaded: {reason}")
