"""An exported model's inputs and outputs in device memory."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty
from kvplug.dtypes import FLOAT32, INT8
from kvplug.model.spec import LOGITS, Step

ALIGNMENT = 256  # TensorRT asks this of every address


def free_bytes() -> int:
    return int(driver.call("cuMemGetInfo")[0])


def move_rows(caches: Mapping[str, DeviceView], moves: Sequence[tuple[int, int]], stream: int) -> None:
    """Copy rows within every cache, from the first slot of each pair to the second, and wait for the stream."""
    for cache in caches.values():
        row_bytes = cache.nbytes // (cache.shape[0] * cache.shape[1])
        for source, target in moves:
            addresses = (cache.address + slot * row_bytes for slot in (target, source))
            driver.call("cuMemcpyDtoDAsync", *addresses, row_bytes, stream)
    driver.call("cuStreamSynchronize", stream)


class StepMemory:
    """Room for a step's inputs and logits. It grows when it must, so steps of one shape keep their addresses."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._inputs = empty((0,), INT8)
        self._logits = empty((0,), FLOAT32)

    def upload(self, step: Step, stream: int) -> dict[str, DeviceView]:
        """Upload the step's inputs in one copy. Return their views, and one for the logits."""
        inputs = step.inputs()
        aligned = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in inputs.values()]
        *starts, size = accumulate(aligned, initial=0)
        packed = np.zeros(size, INT8)
        for start, array in zip(starts, inputs.values(), strict=True):
            packed[start : start + array.nbytes] = array.ravel().view(INT8)
        rows = len(step.logit_rows)
        if size > self._inputs.nbytes:
            self._inputs = empty((2 * size,), INT8)
        if rows * self._vocab_size > self._logits.shape[0]:
            self._logits = empty((rows * self._vocab_size,), FLOAT32)
        self._inputs.part(0, (size,)).upload(packed, stream)
        views = {
            name: DeviceView(self._inputs.address + start, array.dtype, array.shape, self._inputs)
            for start, (name, array) in zip(starts, inputs.items(), strict=True)
        }
        return views | {LOGITS: self._logits.part(0, (rows, self._vocab_size))}
