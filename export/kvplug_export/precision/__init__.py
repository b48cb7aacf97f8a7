"""16-bit models: making them, and the baselines that they are judged by."""

from kvplug_export.precision.baseline import to_plain_run

__all__ = ["to_plain_run"]
