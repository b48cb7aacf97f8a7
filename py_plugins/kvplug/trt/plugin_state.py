"""What a plugin takes into its engine beside its attributes: its kernels, and the card that it planned for."""

import hashlib
import inspect
import json
import lzma
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path

from kvplug.cuda import cubins, plans
from kvplug.cuda.compiler import sources
from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel
from kvplug.errors import KvplugError


@lru_cache(maxsize=16)
def pack(device: Device, kernels: frozenset[Kernel]) -> bytes:
    """A line of JSON, then the cubins. Compressed together they are small, for variants have much in common."""
    images = {kernel: cubins.cubin(kernel) for kernel in sorted(kernels, key=str)}
    listed = [[kernel.source, kernel.macros, len(image)] for kernel, image in images.items()]
    header = json.dumps({"release": _release(), "device": asdict(device), "kernels": listed})
    return lzma.compress(b"".join([header.encode(), b"\n", *images.values()]), preset=3)


@lru_cache(maxsize=16)
def unpack(cargo: bytes) -> tuple[Device, frozenset[Kernel]]:
    """From now on this process needs no compiler for these kernels."""
    try:
        line, _, images = lzma.decompress(cargo).partition(b"\n")
        header = json.loads(line)
    except (lzma.LZMAError, ValueError) as error:
        raise KvplugError(f"the engine's kernels are damaged ({error}). Build it again.") from None
    if header["release"] != _release():
        raise KvplugError("the engine was built by another release of kvplug. Build it again.")
    facts = header["device"]
    device, kernels, start = Device(**facts | {"tuned": tuple(map(tuple, facts["tuned"]))}), set(), 0
    for source, macros, size in header["kernels"]:
        kernels.add(kernel := Kernel(source, device.architecture, tuple(map(tuple, macros))))
        cubins.adopt(kernel, images[start : start + size])
        start += size
    return device, frozenset(kernels)


@cache
def _release() -> str:
    """Kernels fit only the planners that they were written with, and an engine's workspace only its planner's plans."""
    planners = [
        path.read_bytes()
        for path in (
            Path(inspect.getfile(Device)),
            Path(inspect.getfile(Kernel)),
            *sorted(Path(plans.__file__).parent.glob("*.py")),
        )
    ]
    return hashlib.sha256(repr((sources(), planners)).encode()).hexdigest()
