"""Whether a model is too large for this machine, before its weights are downloaded."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from kvplug.memory import physical_bytes
from kvplug_export.hf.quantised import is_mxfp4


def oversized_weights(config: Any, skeleton: Any) -> str | None:
    """Return the reason if the weights would not fit memory in float32. Those stored so can stay mapped."""
    if not is_mxfp4(config) and config.dtype not in (torch.float16, torch.bfloat16):
        return None
    needed = 4 * skeleton.num_parameters()
    if needed > (memory := physical_bytes() + _swap_bytes()):
        return (
            f"its weights take {needed / 2**30:.1f} GiB in float32, which an export needs, "
            f"but this machine has {memory / 2**30:.1f} GiB of memory and swap."
        )
    return None


def _swap_bytes() -> float:
    """Return the size of swap. Other systems than Linux add it as they need it."""
    report = Path("/proc/meminfo")
    found = report.is_file() and re.search(r"SwapTotal:\s*(\d+) kB", report.read_text())
    return 1024 * int(found[1]) if found else math.inf
