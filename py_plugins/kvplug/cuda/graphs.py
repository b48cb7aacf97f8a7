"""CUDA streams and graphs."""

import weakref
from collections.abc import Callable
from typing import Any

from kvplug.cuda import driver


class Stream:
    """A non-blocking stream in the current context. It does not wait for the default stream."""

    def __init__(self) -> None:
        cuda = driver.bindings()
        self.handle = int(driver.call("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        weakref.finalize(self, cuda.cuStreamDestroy, self.handle).atexit = False


class Graph:
    """A CUDA graph of the work that `enqueue(stream)` queues. It keeps `enqueue` alive, and so whatever that holds."""

    def __init__(self, enqueue: Callable[[int], object], stream: Stream | None = None) -> None:
        """Capture the work, without running it, on `stream` or else on a new one."""
        self._enqueue = enqueue
        cuda = driver.bindings()
        stream = stream or Stream()
        driver.call("cuStreamBeginCapture", stream.handle, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueue(stream.handle)
        finally:
            # Unchecked here, so that an error in `enqueue` is the one that is seen.
            status, graph = cuda.cuStreamEndCapture(stream.handle)
            if not status:
                weakref.finalize(self, cuda.cuGraphDestroy, graph).atexit = False
        driver.check("cuStreamEndCapture", status)
        self._graph = graph
        self._executable = driver.call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, cuda.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        driver.call("cuGraphLaunch", self._executable, stream)

    def uses_host(self) -> bool:
        """Return whether a replay would call a function on the host, or copy from or to the host's memory."""
        count = driver.call("cuGraphGetNodes", self._graph)[1]
        return bool(count) and any(map(_uses_host, driver.call("cuGraphGetNodes", self._graph, count)[0]))


def _uses_host(node: Any) -> bool:
    types = driver.bindings().CUgraphNodeType
    kind = driver.call("cuGraphNodeGetType", node)
    if kind != types.CU_GRAPH_NODE_TYPE_MEMCPY:
        return bool(kind == types.CU_GRAPH_NODE_TYPE_HOST)
    copy = driver.call("cuGraphMemcpyNodeGetParams", node)
    return _on_host(copy.srcMemoryType, copy.srcDevice) or _on_host(copy.dstMemoryType, copy.dstDevice)


def _on_host(memory_type: Any, address: Any) -> bool:
    cuda = driver.bindings()
    if memory_type == cuda.CUmemorytype.CU_MEMORYTYPE_UNIFIED:
        # Only the address can tell, and the driver does not know one in pageable memory.
        status, memory_type = cuda.cuPointerGetAttribute(
            cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address
        )
        if status:
            return True
    return int(memory_type) == int(cuda.CUmemorytype.CU_MEMORYTYPE_HOST)
