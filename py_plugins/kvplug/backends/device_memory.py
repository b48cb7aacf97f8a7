"""An exported model's inputs and outputs in device memory."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty, pinned
from kvplug.cuda.plan import round_up
from kvplug.cuda.plans.sample import SAMPLE
from kvplug.dtypes import FLOAT32, INT8, Array
from kvplug.memory import available_bytes
from kvplug.model.spec import LOGITS

ALIGNMENT = 256  # TensorRT asks this of every address
MIN_INPUT_BYTES = 1 << 20  # enough for most steps, since growing costs the graphs
# Of a card's memory. The rest is for CUDA graphs, execution contexts, loaded kernels and the libraries' workspaces.
CACHE_SHARE = 0.9
SETTINGS = "sampling settings"
SAMPLES = "samples"


def free_bytes() -> int:
    """Return the current device's free memory."""
    # A Jetson shares the host's memory, and its driver counts the page cache as used.
    if driver.device_attribute(driver.default_device(), "INTEGRATED"):
        return available_bytes()
    return int(driver.call("cuMemGetInfo")[0])


def cache_bytes(reserved: int) -> int:
    """Return what caches may take of the current device's free memory, if a runner also needs `reserved` bytes."""
    return int(CACHE_SHARE * max(free_bytes() - reserved, 0))


def move_rows(cache: DeviceView, moves: Sequence[tuple[int, int]], stream: int) -> None:
    """Queue copies of rows within a cache, from the first slot of each pair to the second."""
    _copy_parts(cache, cache, cache.nbytes // (cache.shape[0] * cache.shape[1]), moves, stream)


def copy_blocks(new: DeviceView, old: DeviceView, moves: Sequence[tuple[int, int]], stream: int) -> None:
    """Copy the blocks that both buffers have, and then those that move, and wait for the stream."""
    driver.call("cuMemcpyDtoDAsync", new.address, old.address, min(new.nbytes, old.nbytes), stream)
    _copy_parts(new, old, old.nbytes // old.shape[0], moves, stream)
    driver.call("cuStreamSynchronize", stream)


def _copy_parts(to: DeviceView, of: DeviceView, nbytes: int, moves: Sequence[tuple[int, int]], stream: int) -> None:
    for source, target in moves:
        driver.call("cuMemcpyDtoDAsync", to.address + target * nbytes, of.address + source * nbytes, nbytes, stream)


class StepMemory:
    """Room for a step's inputs, logits and samples. It grows when it must, so steps of one shape keep their addresses.

    Inputs and samples pass through pinned memory.
    """

    def __init__(self, vocab_size: int, rows: int) -> None:
        self._vocab_size = vocab_size
        self._allocate_inputs(MIN_INPUT_BYTES)
        self._allocate_rows(rows)

    @staticmethod
    def nbytes(vocab_size: int, rows: int) -> int:
        """Return the device memory that it takes for this many rows of logits."""
        return MIN_INPUT_BYTES + rows * (vocab_size * FLOAT32.itemsize + SAMPLE.itemsize)

    @property
    def addresses(self) -> tuple[int, ...]:
        return self._inputs.address, self._logits.address, self._samples.address

    def upload(self, inputs: Mapping[str, Array], rows: int, stream: int) -> dict[str, DeviceView]:
        """Upload a step's inputs in one copy. Return their views, and those of its logits and samples."""
        *starts, size = accumulate((round_up(array.nbytes, ALIGNMENT) for array in inputs.values()), initial=0)
        driver.call("cuStreamSynchronize", stream)  # the upload of an interrupted step may still be reading
        if size > self._inputs.nbytes:
            self._allocate_inputs(2 * size)
        if rows > self._samples.shape[0]:
            self._allocate_rows(rows)
        views = {}
        for start, (name, array) in zip(starts, inputs.items(), strict=True):
            self._host_inputs[start : start + array.nbytes] = array.ravel().view(INT8)
            views[name] = DeviceView(self._inputs.address + start, array.dtype, array.shape, self._inputs)
        self._inputs.part(0, (size,)).upload(self._host_inputs[:size], stream)
        return views | {LOGITS: self._logits.part(0, (rows, self._vocab_size)), SAMPLES: self._samples.part(0, (rows,))}

    def download_samples(self, rows: int, stream: int) -> Array:
        """Wait for the stream, and return the first rows' samples. The next call overwrites them."""
        return self._samples.part(0, (rows,)).download(stream, self._host_samples[:rows])

    def download_logits(self, first_row: int, rows: int, stream: int) -> Array:
        return self._logits.part(first_row * self._vocab_size, (rows, self._vocab_size)).download(stream)

    def _allocate_inputs(self, nbytes: int) -> None:
        self._host_inputs = pinned(nbytes, INT8)
        self._inputs = empty((nbytes,), INT8)

    def _allocate_rows(self, rows: int) -> None:
        self._logits = empty((rows, self._vocab_size), FLOAT32)
        self._host_samples = pinned(rows, SAMPLE)
        self._samples = empty((rows,), SAMPLE)
