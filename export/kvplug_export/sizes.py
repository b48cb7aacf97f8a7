"""What a model's configuration says is too large, before its weights are downloaded. A doubt refuses nothing."""

import math
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from kvplug.memory import physical_bytes
from kvplug.ops.attention import MAX_HEAD_SIZE
from kvplug_export.quiet import quiet


def oversized_heads(config: Any) -> str | None:
    size = getattr(config, "head_dim", None)
    if isinstance(size, int) and size > MAX_HEAD_SIZE:
        return f"its heads have {size} values, but the ops take at most {MAX_HEAD_SIZE}."
    return None


def oversized_weights(config: Any, architecture: Any, is_mxfp4: bool) -> str | None:
    """Weights that must be widened need memory of their own. float32 ones can stay mapped from their files."""
    if not is_mxfp4 and config.dtype not in (torch.float16, torch.bfloat16):
        return None
    try:
        with quiet(), torch.device("meta"):
            needed = 4 * architecture(deepcopy(config)).num_parameters()
    except Exception:  # loading the model will say why
        return None
    if needed > (memory := physical_bytes() + _swap_bytes()):
        return (
            f"its weights take {needed / 2**30:.1f} GiB in float32, which an export needs, "
            f"but this machine has {memory / 2**30:.1f} GiB of memory and swap."
        )
    return None


def _swap_bytes() -> float:
    """Other systems than Linux add swap as they need it."""
    report = Path("/proc/meminfo")
    found = report.is_file() and re.search(r"SwapTotal:\s*(\d+) kB", report.read_text())
    return 1024 * int(found[1]) if found else math.inf
