"""Registering the plugins."""

import threading
from itertools import product
from typing import Any

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, REGISTRY
from kvplug.ops.fused import FUSED_OPS
from kvplug.ops.schema import Op
from kvplug.trt.library import is_rtx, tensorrt

# TensorRT's parser looks in the first unless a node has a plugin_namespace.
NAMESPACES = ("", DOMAIN)

_lock = threading.Lock()
_creators: dict[tuple[str, int, str], Any] = {}  # TensorRT's registry does not keep them alive


def plugin_identities() -> list[tuple[Op, str]]:
    """Return each op with each of its namespaces. The fused ops' nodes name theirs, so they stay out of the first."""
    return [*product(REGISTRY.values(), NAMESPACES), *product(FUSED_OPS.values(), [DOMAIN])]


def register() -> None:
    """Make the ops known to TensorRT, for parsing models and loading engines. Doing it again is harmless."""
    if is_rtx():
        raise KvplugError(
            "TensorRT-RTX has no plugins. Install tensorrt, or build without them: kvplug build --no-plugins."
        )
    from kvplug.trt.plugin import Creator

    registry = tensorrt().get_plugin_registry()
    with _lock:
        for op, namespace in plugin_identities():
            if (key := (op.name, op.since_version, namespace)) not in _creators:
                creator = Creator(op, namespace)
                if not registry.register_creator(creator, namespace):
                    raise KvplugError(
                        f"Another library has registered a TensorRT plugin {op.name} in namespace '{namespace}'."
                    )
                _creators[key] = creator
