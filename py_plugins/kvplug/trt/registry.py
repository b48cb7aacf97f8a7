"""Registering the plugins."""

import threading
from typing import Any

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, OPS
from kvplug.trt.library import is_rtx, tensorrt

VERSION = "1"
# TensorRT's parser looks in the first unless a node has a plugin_namespace.
NAMESPACES = ("", DOMAIN)

_lock = threading.Lock()
_creators: dict[tuple[str, str], Any] = {}


def register() -> None:
    """Make the ops known to TensorRT, for parsing models and loading engines. Doing it again is harmless."""
    if is_rtx():
        raise KvplugError(
            "TensorRT-RTX has no plugins. Install tensorrt, or build without them: kvplug build --no-plugins."
        )
    from kvplug.trt.plugin import Creator

    registry = tensorrt().get_plugin_registry()
    with _lock:
        for name, namespace in ((name, namespace) for name in OPS for namespace in NAMESPACES):
            if (name, namespace) in _creators:
                continue
            creator = Creator(OPS[name], namespace, VERSION)
            if not registry.register_creator(creator, namespace):
                raise KvplugError(
                    f"Another library has registered a TensorRT plugin {name} in namespace '{namespace}'."
                )
            _creators[name, namespace] = creator
