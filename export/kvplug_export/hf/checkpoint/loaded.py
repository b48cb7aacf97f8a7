"""A model that the caller has loaded, as a plain one."""

from typing import Any

from kvplug.errors import KvplugError
from kvplug_export.hf.adapters import refuse_loaded_adapters
from kvplug_export.hf.quantised import declared_quantisation


def plain_model(model: Any) -> Any:
    """Return the model, if it has no adapter and is not quantised."""
    refuse_loaded_adapters(model)
    if reason := declared_quantisation(getattr(model, "config", None), None):
        raise KvplugError(f"The model cannot be exported: {reason}")
    return model
