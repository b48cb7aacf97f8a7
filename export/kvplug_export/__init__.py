"""Making models that use kvplug's ops, and turning them back into standard ONNX."""

from kvplug_export.hf.exporter import export
from kvplug_export.lowering.files import lower
from kvplug_export.quantisation.folders import quantise
from kvplug_export.rewriting.rewriter import rewrite

__all__ = ["export", "lower", "quantise", "rewrite"]
