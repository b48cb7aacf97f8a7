"""Polygraphy runners and a data loader for models with kvplug's ops."""

from kvplug_cli.polygraphy.data_loader import StepLoader
from kvplug_cli.polygraphy.engine_runners import KvplugTrtRunner
from kvplug_cli.polygraphy.runners import KvplugCudaRunner, KvplugLoweredRunner, KvplugOrtRunner

__all__ = ["KvplugCudaRunner", "KvplugLoweredRunner", "KvplugOrtRunner", "KvplugTrtRunner", "StepLoader"]
