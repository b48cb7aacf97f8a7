"""Showing ONNX Runtime the weight files of a model that was rewritten in memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@contextmanager
def in_place_of(source: Path | bytes, rewritten: bytes | None, options: SessionOptions) -> Iterator[Path | bytes]:
    """What to load with `options`."""
    import onnxruntime

    if rewritten is None or isinstance(source, bytes):
        yield rewritten or source
    elif onnxruntime.__version__.startswith("1.20."):
        # It does not know the option. Later versions refuse links that lead out of the model's folder.
        with tempfile.TemporaryDirectory(prefix="kvplug-") as folder:
            for path in set(source.parent.iterdir()) - {source}:
                Path(folder, path.name).symlink_to(path.resolve())
            Path(folder, source.name).write_bytes(rewritten)
            yield Path(folder, source.name)
    else:
        if not _weights_folder(options):
            options.add_session_config_entry(WEIGHTS_FOLDER, str(source.parent.resolve()))
        yield rewritten


@contextmanager
def reusable(options: SessionOptions | None) -> Iterator[None]:
    """A folder left in the caller's options would give their next model this one's weights, without a word."""
    was_unset = options is not None and not _weights_folder(options)
    try:
        yield
    finally:
        if was_unset and options is not None and _weights_folder(options):
            options.add_session_config_entry(WEIGHTS_FOLDER, "")


def _weights_folder(options: SessionOptions) -> str:
    try:
        return str(options.get_session_config_entry(WEIGHTS_FOLDER))
    except RuntimeError:
        return ""
