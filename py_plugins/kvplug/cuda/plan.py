"""What a planner returns: everything about a call but its addresses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import PurePosixPath
from typing import NamedTuple

from kvplug.dtypes import DType

# A saved TensorRT engine holds cubins and a workspace size, and the release that loads it plans its launches again.
# An engine loads only where this number is the one that it was built with. Raise it when a planner gives another
# result for the same call and device:
# - the layout or the meaning of a kernel's parameters
# - a kernel's file name or macros
# - a grid, a block size, shared memory, an alignment, or the order of launches
# - the workspace's size or layout
# - the inputs, outputs or attributes of an op in ops/fused
# - the fields of Device, the names of tuned choices, or the format of trt/plugin_state.py
# An edit inside the kernels needs no new version, since an engine runs the cubins that it was built with.
# tests/cuda/test_plan_abi.py notices changed values, but not a value that has only changed its meaning.
PLAN_ABI_VERSION = 5

WORKSPACE = "workspace"


@dataclass(frozen=True)
class Kernel:
    """A kernel variant: a source file, whose one kernel has the file's name, and the macros that specialise it."""

    source: str
    architecture: int
    macros: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, source: str, architecture: int, **macros: int | str | DType) -> "Kernel":
        return cls(source, architecture, tuple((name.upper(), str(value)) for name, value in macros.items()))

    @property
    def name(self) -> str:
        return PurePosixPath(self.source).stem

    @property
    def target(self) -> str:
        """The architecture to compile for. Kernels in a `hopper` folder need sm_90a, which later GPUs cannot run."""
        return f"sm_{self.architecture}" + ("a" if PurePosixPath(self.source).parent.name == "hopper" else "")

    def __str__(self) -> str:
        macros = ", ".join(f"{name.lower()}={value}" for name, value in self.macros)
        return f"{self.name}({macros}) for {self.target}"


class Pointer(NamedTuple):
    """A byte offset into one of the op's tensors, or into the workspace. It is null if the call has no such tensor."""

    tensor: str
    offset: int = 0


NULL = Pointer("")


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The kernel takes one struct, which is `pointers` followed by `constants`."""

    kernel: Kernel
    grid: tuple[int, int]
    threads: int
    pointers: tuple[Pointer, ...]
    constants: bytes
    shared_bytes: int = 0
    # Programmatic dependent launch: the kernel may start before the previous one ends, and waits for it itself.
    programmatic_launch: bool = False


class Copy(NamedTuple):
    """A copy of an input cache to its output. Kernels write through the output, so it is needed if the two differ."""

    target: str
    source: str
    nbytes: int


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...] = ()
    # The workspace needs no zeroing, and holds nothing between calls.
    workspace_bytes: int = 0
    # In bytes, for tensors that need more than their element's alignment.
    alignments: Mapping[str, int] = field(default_factory=dict)
    # Made before the launches, where the two addresses differ.
    copies: tuple[Copy, ...] = ()

    @property
    def kernels(self) -> set[Kernel]:
        return {launch.kernel for launch in self.launches}


def lay_out(*sizes: int) -> tuple[list[Pointer], int]:
    """Place parts of these sizes in the workspace. Return their starts, and the workspace's size."""
    *starts, end = accumulate((round_up(size, 256) for size in sizes), initial=0)
    return [Pointer(WORKSPACE, start) for start in starts], end


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
