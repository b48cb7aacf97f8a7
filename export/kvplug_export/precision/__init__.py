"""16-bit models: downcasting to them, and the baselines that their accuracy is judged against."""

from kvplug_export.precision.baseline import to_plain_run

__all__ = ["to_plain_run"]
