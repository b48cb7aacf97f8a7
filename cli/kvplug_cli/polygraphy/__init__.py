"""Polygraphy runners and a data loader for models with kvplug's ops."""

from kvplug_cli.polygraphy.data_loader import StepLoader
from kvplug_cli.polygraphy.runners import KvplugLoweredRunner, KvplugOrtRunner

__all__ = ["KvplugLoweredRunner", "KvplugOrtRunner", "StepLoader"]
