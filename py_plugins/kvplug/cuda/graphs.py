"""CUDA streams and graphs."""

import weakref
from collections.abc import Callable

from kvplug.cuda import driver


class Stream:
    """A non-blocking stream in the current context. It does not wait for the default stream."""

    def __init__(self) -> None:
        cuda = driver.bindings()
        self.handle = int(driver.call("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        weakref.finalize(self, cuda.cuStreamDestroy, self.handle).atexit = False


class Graph:
    """A CUDA graph of the work that `enqueue(stream)` queues. It keeps `enqueue` alive, and so whatever that holds."""

    def __init__(self, enqueue: Callable[[int], object]) -> None:
        self._enqueue = enqueue
        cuda = driver.bindings()
        stream = Stream()
        driver.call("cuStreamBeginCapture", stream.handle, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue(stream.handle)
        finally:
            # Unchecked here, so that an error in `enqueue` is the one that is seen.
            status, graph = cuda.cuStreamEndCapture(stream.handle)
            if not status:
                weakref.finalize(self, cuda.cuGraphDestroy, graph).atexit = False
        driver.check("cuStreamEndCapture", status)
        self._executable = driver.call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, cuda.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        driver.call("cuGraphLaunch", self._executable, stream)
