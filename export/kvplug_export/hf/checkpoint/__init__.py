"""A checkpoint as the tensors of the plain model that it stands for, each read only when it is wanted."""

from kvplug_export.hf.checkpoint.checkpoint import Checkpoint
from kvplug_export.hf.checkpoint.checks import is_unneeded
from kvplug_export.hf.checkpoint.lazy import LazyTensor, QuantisedLayout
from kvplug_export.hf.checkpoint.loaded import plain_model

__all__ = ["Checkpoint", "LazyTensor", "QuantisedLayout", "is_unneeded", "plain_model"]
