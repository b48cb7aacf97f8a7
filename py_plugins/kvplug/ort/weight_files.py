"""A model's weight files: checking them, and loading them for a model that was rewritten in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError

from kvplug.errors import KvplugError, incomplete_weights
from kvplug.files import temporary_folder

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
LARGEST_FOLDED = "optimization.constant_folding_max_output_size_in_bytes"
OUTSIDE_ARENA = "session.use_device_allocator_for_initializers"

_options_lock = RLock()


def _renew_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _options_lock
    _options_lock = RLock()


os.register_at_fork(after_in_child=_renew_lock)


def check_complete(source: Path) -> None:
    """Raise if an ONNX file is damaged, or a file of its weights is missing or too short."""
    try:
        graph = onnx.load_from_string(source.read_bytes()).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not graph.output:
        raise KvplugError(
            f"ONNX Runtime cannot load {source}: it is damaged, cut short, or not an ONNX model. "
            "Copy or download it again, or export the model again."
        )
    for tensor in graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if "location" in place:
            file = source.parent / place["location"]
            end = sum(int(place[key]) for key in ("offset", "length") if place.get(key, "").isdecimal())
            if not file.is_file() or file.stat().st_size < end:
                raise KvplugError(f"The model cannot be loaded: {incomplete_weights(file)}")


def has_weight_files(source: Path | bytes, proto: onnx.ModelProto) -> bool:
    """Return whether every weight is in the model, or in a file that `weight_file` finds."""
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    return all(weight_file(source, place) for place in {entry.value for entry in entries if entry.key == "location"})


def weight_file(source: Path | bytes, location: str) -> Path | None:
    """Return the file that a model names, if that is in its folder. It may be a link into the model's real folder."""
    if isinstance(source, bytes) or "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
        return None
    if not os.path.isfile(source.parent / location):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        return None
    file = (source.parent / location).resolve()
    return file if any(map(file.is_relative_to, (source.parent.resolve(), source.resolve().parent))) else None


@contextmanager
def over_same_weights(source: Path | bytes, rewritten: bytes | None, options: SessionOptions) -> Iterator[Path | bytes]:
    """Yield what to load with `options`: `source`, or `rewritten` set up to find the weight files of `source`."""
    import onnxruntime

    # A weight above the default limit would be upcast again on every run.
    if rewritten:
        _set_default(options, LARGEST_FOLDED, str(2**40))
    if rewritten is None or isinstance(source, bytes):
        yield rewritten or source
    elif onnxruntime.__version__.startswith("1.20."):
        # Its arena would keep each upcast weight beside the copy that is laid out for the kernels.
        _set_default(options, OUTSIDE_ARENA, "1")
        # It does not know WEIGHTS_FOLDER. Later versions refuse links that lead out of the model's folder.
        with temporary_folder() as folder:
            for path in set(source.parent.iterdir()) - {source}:
                Path(folder, path.name).symlink_to(path.resolve())
            Path(folder, source.name).write_bytes(rewritten)
            yield Path(folder, source.name)
    else:
        weights_folder, rewritten = _resolve_links(source, rewritten)
        set_entry(options, WEIGHTS_FOLDER, str(weights_folder))
        yield rewritten


def _resolve_links(source: Path, rewritten: bytes) -> tuple[Path, bytes]:
    """Return the folder that really holds the weights, and the model with their locations relative to it.

    In Hugging Face's cache each file is a link into one other folder. ONNX Runtime follows such links for a model that
    it reads from a file, but not for one that it is given as bytes.
    """
    folder, real_folder = source.parent.resolve(), source.resolve().parent
    if real_folder == folder:
        return folder, rewritten
    model = onnx.load_from_string(rewritten)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            if not (file := (folder / entry.value).resolve()).is_relative_to(real_folder):
                return folder, rewritten
            entry.value = file.relative_to(real_folder).as_posix()
    return real_folder, bytes(model.SerializeToString())


@contextmanager
def restoring_weights_folder(options: SessionOptions | None) -> Iterator[None]:
    """Restore the options' weights folder after this block, or their next model would get this one's weights."""
    if options is None:
        yield
        return
    with _options_lock:  # threads may share them too
        before = _entry(options, WEIGHTS_FOLDER)
        try:
            yield
        finally:
            set_entry(options, WEIGHTS_FOLDER, before)


def set_entry(options: SessionOptions, key: str, value: str) -> None:
    if _entry(options, key) != value:  # ONNX Runtime warns of each change
        options.add_session_config_entry(key, value)


def _set_default(options: SessionOptions, key: str, value: str) -> None:
    if not _entry(options, key):
        options.add_session_config_entry(key, value)


def _entry(options: SessionOptions, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""
