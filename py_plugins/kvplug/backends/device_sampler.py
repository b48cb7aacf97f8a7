"""Sampling on a GPU: the kernel's launch, and its settings and results as the runtime sees them."""

import warnings
from collections.abc import Sequence

import numpy as np

from kvplug.cuda import driver
from kvplug.cuda.cubins import cubin
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import DeviceView
from kvplug.cuda.plans import sample
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.sampling import RowSettings


def has_sampling_kernel(ordinal: int) -> bool:
    """Return whether the kernel is at hand, and warn if not. A host that serves an engine may have no compiler."""
    try:
        cubin(sample.kernel(driver.device_facts(ordinal)))
    except KvplugError as error:
        warnings.warn(f"Tokens are sampled on the host, which is slower. {error}", stacklevel=1)
        return False
    return True


def pack_settings(rows: Sequence[RowSettings], count: int) -> Array:
    """Return the kernel's settings for `count` rows. It skips those past `rows`, and those that go to the host."""
    settings = np.zeros(count, sample.SETTINGS)
    settings[: len(rows)] = [
        (
            row.key,
            row.top_p,
            sample.scale_of(row.temperature),
            min(row.top_k, row.vocab_size),
            row.position,
            0 if row.needs_logits else row.vocab_size,
            row.top_two,
        )
        for row in rows
    ]
    return settings


class DeviceSampler:
    """The sampling kernel's launch over these arrays, in the current context."""

    def __init__(self, logits: DeviceView, settings: DeviceView, samples: DeviceView, ordinal: int) -> None:
        self._views = (logits, settings, samples)
        rows, vocab_size = logits.shape
        self._plan = PreparedPlan(sample.plan(rows, vocab_size, driver.device_facts(ordinal)), sample.TENSORS)

    def enqueue(self, stream: int) -> None:
        self._plan.launch([view.address for view in self._views], stream)
