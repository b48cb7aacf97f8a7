"""The window pass for a model folder, and the manifest that describes the model after it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx

from kvplug.graph.passes.windows import find_windows, split_windows
from kvplug.model.folder import Manifest, onnx_file
from kvplug.ort.passes import load_checked

Pass = Callable[[onnx.ModelProto], None]


def window_pass(manifest: Manifest, file: Path) -> tuple[Manifest, Pass | None]:
    """Return the manifest with each cache's window, and the pass to load the file with. Without windows, no pass."""
    # Most models have none, and their graphs need not be read twice.
    if not any(attributes.get("window") for attributes in manifest.node_attributes):
        return manifest, None
    windows = find_windows(load_checked(onnx_file(file)), manifest.max_context)
    if not windows:
        return manifest, None
    return manifest.with_windows(windows), partial(split_windows, max_context=manifest.max_context)
