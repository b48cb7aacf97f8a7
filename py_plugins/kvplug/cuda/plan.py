"""What a planner returns: everything about a call but its addresses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from kvplug.dtypes import DType

WORKSPACE = "workspace"


@dataclass(frozen=True)
class Kernel:
    """A variant: a source file, whose one kernel has the file's name, and the macros that specialise it."""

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
        """The kernels in a `hopper` folder use instructions that later architectures lack."""
        return f"sm_{self.architecture}" + ("a" if PurePosixPath(self.source).parent.name == "hopper" else "")

    def __str__(self) -> str:
        macros = ", ".join(f"{name.lower()}={value}" for name, value in self.macros)
        return f"{self.name}({macros}) for {self.target}"


class Pointer(NamedTuple):
    """Into one of the op's tensors, or the workspace. It is null if the call has no such tensor."""

    tensor: str
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """A kernel takes one struct, which is `pointers` followed by `constants`."""

    kernel: Kernel
    grid: tuple[int, int]
    threads: int
    pointers: tuple[Pointer, ...]
    constants: bytes
    shared_bytes: int = 0
    # It may start before the launch ahead of it ends, and waits for that itself.
    starts_early: bool = False


class Copy(NamedTuple):
    """Kernels write through an output's pointer, so one that is not in its input's place starts as a copy of it."""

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
