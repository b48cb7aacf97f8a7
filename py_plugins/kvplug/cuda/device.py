"""What a planner knows about a GPU."""

from dataclasses import dataclass

from kvplug.errors import KvplugError

ARCHITECTURES = (80, 86, 89, 90, 100, 120)
# Shared memory of a multiprocessor. Every other architecture from sm_80 on has at least 100 KiB.
SHARED_KIB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


@dataclass(frozen=True)
class Device:
    """A GPU's properties.

    Kernel variants do not depend on `multiprocessors` or `l2_bytes`, so they can be compiled without the GPU.
    """

    architecture: int
    multiprocessors: int = 1
    l2_bytes: int = 0
    hopper: bool = False  # whether to plan on the kernels that only sm_90 can run
    tuned: tuple[tuple[str, str], ...] = ()  # (tuning key, name of the fastest choice), as in plans/tiling.py

    def __post_init__(self) -> None:
        if self.architecture < ARCHITECTURES[0]:
            raise KvplugError(f"The card is sm_{self.architecture}, but the kernels need sm_80 (Ampere) or later.")

    def shared_bytes(self, blocks: int) -> int:
        """Return the shared memory that each block can have if `blocks` of them share a multiprocessor."""
        return SHARED_KIB.get(self.architecture, 100) * 1024 // blocks - RESERVED_SHARED_BYTES
