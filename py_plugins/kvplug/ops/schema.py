"""The classes with which an op is declared.

One declaration gives the ONNX schema, shape inference, the checks in Python and in the native library, and the
reference page.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, Array, DType

DOMAIN = "kvplug"
FUSED_DOMAIN = "kvplug.fused"  # of the ops that are made as a model loads, and never stored
OPSET = 1  # the newest opset of the domain, which is the highest since_version of any op
INT32_MAX = 2**31 - 1
FLOAT32_MAX = (2 - 2**-23) * 2**127

Size = int | str | None  # known, symbolic or unknown


class TensorSpec(NamedTuple):
    """A tensor without its values. `shape` is None if the rank is unknown."""

    dtype: DType
    shape: tuple[Size, ...] | None


@dataclass(frozen=True)
class Dim:
    """A size that every tensor naming it shares. An attribute of the same name also sets it."""

    name: str
    minimum: int = 0
    maximum: int = INT32_MAX
    plus: int = 0

    @property
    def is_fixed(self) -> bool:
        return self.minimum == self.maximum

    def __add__(self, extra: int) -> "Dim":
        return replace(self, plus=self.plus + extra)

    def __str__(self) -> str:
        return f"{self.name}+{self.plus}" if self.plus else self.name


@dataclass(frozen=True)
class TypeGroup:
    """Tensors that share one type, like an ONNX type constraint.

    A group that has only outputs takes the activations' type if it allows it, and otherwise its own first type.
    """

    name: str
    dtypes: tuple[DType, ...]


ACTIVATION = TypeGroup("activation", (FLOAT32, FLOAT16, BFLOAT16))
CACHE = TypeGroup("cache", (FLOAT32, FLOAT16, BFLOAT16, INT8, FLOAT8))
STATE = TypeGroup("state", (FLOAT32,))  # a pool of recurrent states
INDEX = TypeGroup("index", (INT32,))
LSE = TypeGroup("lse", (FLOAT32,))


@dataclass(frozen=True)
class Tensor:
    name: str
    group: TypeGroup
    dims: tuple[Dim, ...]
    doc: str
    optional: bool = False
    # The attribute that says whether the tensor is there.
    present_if: str = ""
    # "k" if the attributes k_strides and k_offset can place the tensor inside a larger buffer.
    strided_by: str = ""
    # The input whose buffer an output may share.
    updates: str = ""

    @property
    def required(self) -> bool:
        return not (self.optional or self.present_if)

    def is_present(self, attributes: Mapping[str, Any]) -> bool:
        return not self.present_if or bool(attributes[self.present_if])

    def is_strided(self, attributes: Mapping[str, Any]) -> bool:
        return bool(self.strided_by and attributes[f"{self.strided_by}_strides"])

    @cached_property
    def layout(self) -> str:
        return f"[{', '.join(map(str, self.dims))}]"


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: type[int] | type[float]
    doc: str
    default: float | None = None
    minimum: float | None = None
    maximum: float | None = None
    # For a list attribute, the lengths that it may have.
    lengths: tuple[int | Dim, ...] = ()
    # For a quantisation scale, the input that it applies to. It is positive, and 1 unless that input is quantised.
    scales: str = ""
    required: bool = False

    @property
    def kind_name(self) -> str:
        return self.kind.__name__ + ("s" if self.lengths else "")

    @property
    def range(self) -> tuple[float, float]:
        limit = INT32_MAX if self.kind is int else FLOAT32_MAX
        return -limit if self.minimum is None else self.minimum, limit if self.maximum is None else self.maximum


@dataclass(frozen=True)
class Call:
    """A use of an op whose types, shapes and attributes have been checked."""

    inputs: Mapping[str, TensorSpec]
    attributes: Mapping[str, Any]  # with defaults; None if absent
    sizes: Mapping[str, Size]
    outputs: Sequence[TensorSpec]

    @property
    def known_sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes.items() if isinstance(size, int)}

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Return a tensor's shape. All of its sizes must be known."""
        return tuple(self.known_sizes[dim.name] + dim.plus for dim in tensor.dims)


@dataclass(frozen=True)
class Op:
    """One version of an op.

    A later version may add attributes, and optional inputs and outputs at the end. It cannot change the others, because
    ONNX Runtime keeps one signature for each name.
    """

    name: str
    doc: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    # The NumPy definition: (call, *inputs) -> outputs
    reference: Callable[..., list[Array]]
    attributes: tuple[Attribute, ...] = ()
    # Checks of shapes and attributes that the declaration cannot express.
    extra_check: Callable[[Call], None] | None = None
    # Refuses bad values in the index inputs, which it gets by name.
    check_indices: Callable[[Call, Mapping[str, Array]], None] | None = None
    # The first opset that has this version. It applies until the op's next version.
    since_version: int = 1
    domain: str = DOMAIN

    @property
    def version_attributes(self) -> dict[str, str]:
        """The attributes with which a node names this version. Neither runtime shows a plugin the model's opset."""
        return {"plugin_version": str(self.since_version)} if self.since_version > 1 else {}

    def outputs_with(self, attributes: Mapping[str, Any]) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor.is_present(attributes)]


TOKENS = Dim("tokens")
BATCH = Dim("batch")
NUM_HEADS = Dim("num_heads", minimum=1)
KV_HEADS = Dim("kv_heads", minimum=1)
NUM_SLOTS = Dim("num_slots")
PAGES = (Dim("num_blocks"), Dim("block_size", minimum=1), KV_HEADS)


def flag(name: str, default: int, doc: str) -> Attribute:
    return Attribute(name, int, doc, default=default, minimum=0, maximum=1)


def cache_scales(name: str, cache: str) -> Attribute:
    doc = f"`real = stored * scale` for `{cache}`: one value, or one a KV head."
    return Attribute(name, float, doc, default=1.0, lengths=(1, KV_HEADS), scales=cache)


def tensor_scale(name: str, tensor: str) -> Attribute:
    return Attribute(name, float, f"`real = stored * scale` for `{tensor}`.", default=1.0, scales=tensor)


def placement(prefix: str, tensor: str) -> tuple[Attribute, Attribute]:
    strides = (
        f"(token, head, 1), in elements. With it `{tensor}` is any buffer whose first dimension is `tokens`, "
        f"and element `(t, h, d)` is at `{prefix}_offset + t * strides[0] + h * strides[1] + d`."
    )
    return (
        Attribute(f"{prefix}_strides", int, strides, minimum=0, lengths=(3,)),
        Attribute(f"{prefix}_offset", int, f"In elements. Needs `{prefix}_strides`.", default=0, minimum=0),
    )
