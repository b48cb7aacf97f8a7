"""What an attention kernel is specialised for: the op, its types, its head sizes and its tiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvplug.cuda.plan import Kernel
from kvplug.dtypes import FLOAT32, DType
from kvplug.ops.schema import Call

# The largest key and value that the tensor-core kernel takes.
TENSOR_CORE_SIZES = {"XQAAttention": (512, 512), "MLAPrefill": (256, 256), "MLADecode": (640, 512)}


@dataclass(frozen=True)
class Variant:
    op: str
    activation: DType
    cache: DType
    key_size: int  # without MLAPrefill's rotary part
    value_size: int
    rotary_size: int = 0
    rotary_pitch: int = 0  # the size of the cache's row that holds it

    @classmethod
    def of(cls, op: str, call: Call) -> "Variant":
        sizes = call.known_sizes
        activation, *types = (spec.dtype for spec in call.inputs.values())
        if op == "MLAPrefill":
            return cls(
                op,
                activation,
                call.inputs["latent_cache"].dtype,
                key_size=sizes["nope_size"],
                value_size=sizes["value_size"],
                rotary_size=sizes["key_size"] - sizes["nope_size"],
                rotary_pitch=sizes["row_size"],
            )
        value_size = sizes["latent_size" if op == "MLADecode" else "value_size"]
        return cls(op, activation, types[0], sizes["key_size"], value_size)

    @property
    def is_packed(self) -> bool:
        return self.op == "MLAPrefill"

    @property
    def is_latent(self) -> bool:
        return self.op == "MLADecode"

    @property
    def stored(self) -> DType:
        """The type of the keys and values."""
        return self.activation if self.is_packed else self.cache

    @property
    def macros(self) -> Mapping[str, Any]:
        return {"op": self.op, "activation": self.activation, "cache": self.cache}

    @property
    def sized_macros(self) -> Mapping[str, Any]:
        return {**self.macros, **{name: getattr(self, name) for name in ("key_size", "rotary_size", "value_size")}}

    @property
    def uses_tensor_cores(self) -> bool:
        max_key_size, max_value_size = TENSOR_CORE_SIZES[self.op]
        # A part of a row has to start on 16 bytes.
        multiple = 16 // self.cache.itemsize if self.is_packed else 8
        return (
            self.activation != FLOAT32
            and self.key_size + self.rotary_size <= max_key_size
            and self.value_size <= max_value_size
            and not any(
                size % multiple for size in (self.key_size, self.value_size, self.rotary_size, self.rotary_pitch)
            )
        )


class Tiling(NamedTuple):
    """An attention kernel with its tile size, and what the planner needs to know to launch it."""

    kernel: Kernel
    rows: int
    keys: int
    threads: int
    shared_bytes: int
    resident_blocks: int  # on one multiprocessor
    alignment: int  # of the caches and the output
    key_cost: float  # an estimate of a block's time for one key, in merges of one row of one split
    split_cost: float = 1  # as a multiple of the estimates. With more, there are fewer splits.
