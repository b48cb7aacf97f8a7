"""Giving window layers a block table, slots and a pool size of their own, so that the runtime can free their blocks.

It works on the ONNX proto, since it only renames, and so adds little to the time that a model takes to load.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from kvplug.model.folder import Manifest, onnx_file
from kvplug.model.spec import BLOCKS, WINDOW_BLOCKS, WINDOW_INPUTS, cache_output
from kvplug.ops import DOMAIN
from kvplug.ops.node_checks import walk
from kvplug.ort.passes import load_checked

Pass = Callable[[onnx.ModelProto], None]

# Among the inputs of ReshapeAndCache.
CACHES = slice(1, None, 3)
SLOT_MAPPING = 2
READERS = ("XQAAttention", "MLADecode")  # their inputs are the query, the caches, block_table and seq_lens


class _WindowLayer(NamedTuple):
    """A key and a value cache, or a latent one, that nothing reads but through a window."""

    write: onnx.NodeProto
    readers: list[onnx.NodeProto]
    window: int  # the widest of the readers'

    @property
    def caches(self) -> list[str]:
        return list(self.write.input[CACHES])


def window_pass(manifest: Manifest, file: Path) -> tuple[Manifest, Pass | None]:
    """Return the manifest with each cache's window, and the pass to load the file with. Without windows, no pass."""
    # Most models have none, and their graphs need not be read twice.
    if not any(attributes.get("window") for attributes in manifest.node_attributes):
        return manifest, None
    windows = find_windows(load_checked(onnx_file(file)), manifest.max_context)
    if not windows:
        return manifest, None
    return manifest.with_windows(windows), partial(split_windows, max_context=manifest.max_context)


def find_windows(model: onnx.ModelProto, max_context: int) -> dict[str, int]:
    """Return the window of each cache that `split_windows` gives to the window layers' pool."""
    return {cache: layer.window for layer in _window_layers(model, max_context) for cache in layer.caches}


def split_windows(model: onnx.ModelProto, max_context: int) -> None:
    """Make the window layers read WINDOW_INPUTS, in place."""
    if not (layers := list(_window_layers(model, max_context))):
        return
    graph = model.graph
    for stored in [value for value in graph.input if value.name in WINDOW_INPUTS]:
        graph.input.add().CopyFrom(stored)
        graph.input[-1].name = WINDOW_INPUTS[stored.name]
    for layer in layers:
        layer.write.input[SLOT_MAPPING] = WINDOW_INPUTS["slot_mapping"]
        for reader in layer.readers:
            reader.input[1 + len(layer.caches)] = WINDOW_INPUTS["block_table"]
    caches = {name for layer in layers for name in (*layer.caches, *layer.write.output)}
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in caches:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param == BLOCKS:
                    dim.dim_param = WINDOW_BLOCKS


def _window_layers(model: onnx.ModelProto, max_context: int) -> Iterator[_WindowLayer]:
    """Yield the layers whose windows are shorter than the context. Any that is wired in another way stays as it is."""
    uses = defaultdict(list)
    for node, _ in walk(model):
        for name in set(node.input):
            uses[name].append(node)
    for write in uses["slot_mapping"]:
        caches = write.input[CACHES]
        if not _is_ours(write, "ReshapeAndCache"):
            continue
        if write.output != [cache_output(cache) for cache in caches] or any(uses[cache] != [write] for cache in caches):
            continue
        readers = uses[write.output[0]]
        windows = [_window(reader, write) for reader in readers]
        if readers and readers == uses[write.output[-1]] and all(0 < window < max_context for window in windows):
            yield _WindowLayer(write, readers, max(windows))


def _window(reader: onnx.NodeProto, write: onnx.NodeProto) -> int:
    """Return the window through which a node reads what was written, or 0 if it may read all of it."""
    paged = [*write.output, "block_table", "seq_lens"]
    if not _is_ours(reader, *READERS) or reader.input[1 : 1 + len(paged)] != paged:
        return 0
    return next((attribute.i for attribute in reader.attribute if attribute.name == "window"), 0)


def _is_ours(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.domain == DOMAIN and node.op_type in op_types
