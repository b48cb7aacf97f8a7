"""The native library on memory that shows a stray access, whichever instruction makes it."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np

import kvplug
from kvplug import KvplugError
from kvplug.ops import OPS
from kvplug.ops.checks import check_arrays
from kvplug.ort.binding import run_bound
from kvplug.ort.session import quiet_options, stock_session, translate_errors
from kvplug.testing.backends import OnCpu, one_node_model

GUARD_BYTES = 2**20
CANARY, JUNK = 0xA5, 77
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class Region:
    """A copy of an array between two unreadable stretches. It touches one, and canaries fill the gap to the other."""

    def __init__(self, array, writable, at_start):
        room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
        start = GUARD_BYTES + (0 if at_start else room - array.nbytes)
        end = start + array.nbytes
        self.array = whole[start:end].view(array.dtype).reshape(array.shape)
        self.array[...] = array
        self.canaries = whole[end : GUARD_BYTES + room] if at_start else whole[GUARD_BYTES:start]
        self.canaries[:] = CANARY
        assert not _mprotect(whole.ctypes.data, whole.nbytes, 0)
        assert not _mprotect(whole.ctypes.data + GUARD_BYTES, room, mmap.PROT_READ | writable * mmap.PROT_WRITE)


@dataclass(frozen=True)
class InGuardedMemory(OnCpu):
    """Inputs are read-only and outputs start as junk. No check in Python stands between a call and the library."""

    at_start: bool = False

    def __call__(self, op, inputs, **attributes):
        updated = {tensor.name: tensor.updates for tensor in OPS[op].outputs if tensor.updates in inputs}
        options = quiet_options(self.threads)
        options.register_custom_ops_library(str(kvplug.ort.library_path()))
        session = stock_session(one_node_model(op, inputs, **attributes).SerializeToString(), options)

        read = {name: Region(array, name in updated.values(), self.at_start) for name, array in inputs.items()}
        written = {
            output.name: read[updated[output.name]] for output in session.get_outputs() if output.name in updated
        }
        written |= {name: Region(junk, True, self.at_start) for name, junk in _junk_outputs(op, inputs, attributes)}
        try:
            with translate_errors("The run failed"):
                arrays = ({name: region.array for name, region in side.items()} for side in (read, written))
                return list(run_bound(session, *arrays).values())
        finally:
            for name, region in (read | written).items():
                assert (region.canaries == CANARY).all(), f"there was a write beside {name}"
            for name in updated.values():
                inputs[name][...] = read[name].array


def guarded(backend, at_start=False):
    """Any other back end stays as it is: the emulator checks every access, and CUDA's outputs start as junk."""
    return InGuardedMemory(backend.threads, at_start) if isinstance(backend, OnCpu) else backend


def _junk_outputs(op, inputs, attributes):
    """A wrong call has no output shapes, so there ONNX Runtime is left to allocate."""
    try:
        call = check_arrays(OPS[op], inputs.values(), attributes)
    except KvplugError:
        return []
    pairs = zip(OPS[op].outputs, call.outputs, strict=False)
    return [(tensor.name, np.full(spec.shape, JUNK, spec.dtype)) for tensor, spec in pairs if not tensor.updates]
