"""The state that a plugin serialises into its engine beside its attributes: its cubins, and the GPU it planned for."""

import json
import lzma
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from io import BytesIO

from kvplug.cuda.device import Device
from kvplug.cuda.plan import PLAN_ABI_VERSION, Kernel
from kvplug.errors import KvplugError


@lru_cache(maxsize=16)  # the layers of a model have the same state
def pack(device: Device, cubins: frozenset[tuple[Kernel, bytes]]) -> bytes:
    """Serialise a line of JSON and then the cubins. Variants have much in common, so they compress well together."""
    images = dict(sorted(cubins, key=lambda item: str(item[0])))
    listed = [[kernel.source, kernel.macros, len(image)] for kernel, image in images.items()]
    header = json.dumps({"plan_abi": PLAN_ABI_VERSION, "device": asdict(device), "kernels": listed})
    return lzma.compress(b"".join([header.encode(), b"\n", *images.values()]), preset=3)


@lru_cache(maxsize=16)
def unpack(state: bytes) -> tuple[Device, Mapping[Kernel, bytes]]:
    """Return the GPU and the cubins. Refuse the state of another plan ABI version.

    The cubins may come from another release's sources, so they stay with their engine, out of the kernel cache.
    """
    try:
        stream = BytesIO(lzma.decompress(state))
        header = json.loads(stream.readline())
    except (lzma.LZMAError, ValueError) as error:
        raise KvplugError(f"the engine's kernels are damaged ({error}). Build it again.") from None
    if header.get("plan_abi") != PLAN_ABI_VERSION:
        raise KvplugError("the engine was built by another release of kvplug. Build it again.")
    facts = header["device"]
    device = Device(**facts | {"tuned": tuple(map(tuple, facts["tuned"]))})
    return device, {
        Kernel(source, device.architecture, tuple(map(tuple, macros))): stream.read(size)
        for source, macros, size in header["kernels"]
    }
