"""What this machine has: cores and packages."""

import os
import platform
import re
from importlib import metadata


def core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0))


def is_jetson() -> bool:
    """Return whether this is a Jetson, where CUDA and TensorRT come with JetPack."""
    return "tegra" in platform.release()


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """Return a version's first three numbers, to compare them: (1, 24, 4) for "1.24.4.dev1"."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
