"""`ModelSpec`: the one definition of a model's inputs and states.

The exporter's signature, the checks and padding of a step, the caches' allocation, TensorRT's profiles and Polygraphy's
loader all derive from it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple, get_type_hints

from kvplug.dtypes import FLOAT32, INT32, INT64, Array, DType
from kvplug.ops.attention import BLOCK_TABLE, TREE_MASK
from kvplug.ops.schema import BATCH, CACHE, INT32_MAX, TOKENS, Dim

Shape = tuple[int, ...]

BLOCK_SIZE = 16  # tokens in a block of the cache, unless an engine was built for another size
CACHE_TYPES = {dtype.name: dtype for dtype in CACHE.dtypes}
LOGITS = "logits"
POOL_SHARE = 0.25  # of the memory for caches, the most that recurrent states take

ROWS = Dim("rows")


class CacheSize(NamedTuple):
    """The first dimension of a runner's states, for each kind of state. One that the model lacks is ignored."""

    num_blocks: int
    num_slots: int
    num_window_blocks: int


BLOCKS, SLOTS, WINDOW_BLOCKS = CacheSize._fields


class InputSpec(NamedTuple):
    """One input of a step."""

    dtype: DType
    dims: tuple[Dim, ...]
    padding: int | None  # a value that has no effect; None repeats the last one
    bound: str | None = None  # every value is from 0 to below the size of this name
    added_by: str = ""  # for an optional input: the option of `export` that gives it to a model

    @property
    def symbols(self) -> list[str]:
        """The names of its dimensions in the ONNX file."""
        return ["bounds" if dim.plus else dim.name for dim in self.dims]

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        """Return its shape for the named sizes. One that is not named is 1."""
        return tuple([sizes.get(dim.name, 1) + dim.plus for dim in self.dims])


class Step(NamedTuple):
    """The inputs of one forward pass, in the graph's order. The tokens of all its sequences are packed end to end."""

    input_ids: Annotated[Array, InputSpec(INT64, (TOKENS,), padding=0, bound="vocab_size")]
    position_ids: Annotated[Array, InputSpec(INT64, (TOKENS,), padding=0, bound="max_context")]
    slot_mapping: Annotated[Array, InputSpec(INT32, (TOKENS,), padding=-1)]
    block_table: Annotated[Array, InputSpec(INT32, BLOCK_TABLE.dims, padding=-1)]
    seq_lens: Annotated[Array, InputSpec(INT32, (BATCH,), padding=0)]
    cu_seqlens_q: Annotated[Array, InputSpec(INT32, (BATCH + 1,), padding=None)]
    logit_rows: Annotated[Array, InputSpec(INT64, (ROWS,), padding=0, bound="tokens")]
    # With all bits set, attention is plainly causal.
    tree_mask: Annotated[Array | None, InputSpec(INT32, TREE_MASK.dims, padding=-1, added_by="--speculative")] = None
    # For recurrent layers: the slot that each sequence's state is read from, and written to after each token.
    initial_state_slots: Annotated[Array | None, InputSpec(INT32, (BATCH,), padding=-1)] = None
    state_slot_mapping: Annotated[Array | None, InputSpec(INT32, (TOKENS,), padding=-1)] = None
    # For window layers, once the window pass has given them a pool of their own. No stored file has these.
    window_slot_mapping: Annotated[Array | None, InputSpec(INT32, (TOKENS,), padding=-1)] = None
    window_block_table: Annotated[Array | None, InputSpec(INT32, BLOCK_TABLE.dims, padding=-1)] = None

    def inputs(self) -> dict[str, Array]:
        """Return the arrays that it has, by name."""
        return {name: array for name, array in zip(self._fields, self, strict=True) if array is not None}


STEP_INPUTS: dict[str, InputSpec] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Step, include_extras=True).items()
}
STATE_SLOT_INPUTS = ("initial_state_slots", "state_slot_mapping")
# By the input that each stands in for.
WINDOW_INPUTS = {"slot_mapping": "window_slot_mapping", "block_table": "window_block_table"}


@dataclass(frozen=True)
class StateSpec:
    """A paged cache, which is an input and is written in place. Layers that share one list it under its owner."""

    kind: str  # "key", "value" or "latent"
    layer: int
    dtype: str
    kv_heads: int
    head_size: int
    window: int = 0  # after the window pass: the positions that its readers see. No manifest stores it.

    @property
    def name(self) -> str:
        return f"{self.kind}_cache.{self.layer}"

    @property
    def counted_by(self) -> str:
        """The name of its first dimension."""
        return WINDOW_BLOCKS if self.window else BLOCKS

    @property
    def element_type(self) -> DType:
        return CACHE_TYPES[self.dtype]

    @property
    def row_size(self) -> int:
        """The elements that one token takes."""
        return self.kv_heads * self.head_size

    @property
    def symbols(self) -> list[str | int]:
        """Its shape in the ONNX file."""
        return [self.counted_by, "block_size", self.kv_heads, self.head_size]

    def shape(self, num_blocks: int, block_size: int) -> Shape:
        return num_blocks, block_size, self.kv_heads, self.head_size


@dataclass(frozen=True)
class PoolSpec:
    """A pool of recurrent states, one to a slot, which is an input and is written in place."""

    kind: str  # "conv" or "recurrent"
    layer: int
    slot_shape: Shape  # the shape of one sequence's state
    index: int = 0  # among the layer's pools of this kind

    @property
    def name(self) -> str:
        return f"{self.kind}_state.{self.layer}" + (f".{self.index}" if self.index else "")

    @property
    def counted_by(self) -> str:
        """The name of its first dimension."""
        return SLOTS

    @property
    def element_type(self) -> DType:
        return FLOAT32

    @property
    def slot_size(self) -> int:
        """The elements that one slot takes."""
        return math.prod(self.slot_shape)

    @property
    def symbols(self) -> list[str | int]:
        """Its shape in the ONNX file."""
        return [self.counted_by, *self.slot_shape]

    def shape(self, num_slots: int) -> Shape:
        return num_slots, *self.slot_shape


def cache_output(name: str) -> str:
    """Return the name of the output that is the cache or pool `name` after a step."""
    return f"{name}.out"


def decode_state_name(name: str) -> tuple[str, int] | None:
    """Return the kind and layer of a cache or its output. Files store only the name, and this is its one reader."""
    match = re.fullmatch(r"(key|value|latent)_cache\.(0|[1-9][0-9]*)(\.out)?", name)
    return (match[1], int(match[2])) if match else None


def decode_pool_name(name: str) -> tuple[str, int, int] | None:
    """Return the kind, layer and index of a pool or its output."""
    match = re.fullmatch(r"(conv|recurrent)_state\.(0|[1-9][0-9]*)(?:\.([1-9][0-9]*))?(\.out)?", name)
    return (match[1], int(match[2]), int(match[3] or 0)) if match else None


@dataclass(frozen=True)
class ModelSpec:
    """The interface of an exported model."""

    states: Sequence[StateSpec] = ()
    optional_inputs: Sequence[str] = ()  # those of Step that this model has
    vocab_size: int = INT32_MAX
    max_context: int = INT32_MAX
    pools: Sequence[PoolSpec] = ()  # with any, the model has STATE_SLOT_INPUTS too

    @cached_property
    def inputs(self) -> dict[str, InputSpec]:
        """The step inputs that this model has."""
        optional = {*self.optional_inputs, *(STATE_SLOT_INPUTS if self.pools else ())}
        if self.window:
            optional.update(WINDOW_INPUTS.values())
        absent = Step._field_defaults.keys() - optional
        return {name: spec for name, spec in STEP_INPUTS.items() if name not in absent}

    @cached_property
    def window(self) -> int:
        """The widest window of the caches in the window layers' pool, or 0 if there is no such pool."""
        return max((state.window for state in self.states), default=0)

    @cached_property
    def has_full_caches(self) -> bool:
        """Whether any cache keeps all of a sequence. If none does, `slot_mapping` and `block_table` are not read."""
        return any(not state.window for state in self.states)

    @property
    def all_states(self) -> list[StateSpec | PoolSpec]:
        """The caches and then the pools, in the graph's order."""
        return [*self.states, *self.pools]

    @property
    def speculative(self) -> bool:
        """Whether one step can verify a tree of drafts."""
        return "tree_mask" in self.optional_inputs and not self.pools

    @property
    def input_names(self) -> list[str]:
        return [*self.inputs, *(state.name for state in self.all_states)]

    @property
    def output_names(self) -> list[str]:
        return [LOGITS, *(cache_output(state.name) for state in self.all_states)]

    @property
    def bytes_per_token(self) -> int:
        """What one token takes in all the caches."""
        return sum(state.row_size * state.element_type.itemsize for state in self.states)

    @property
    def bytes_per_slot(self) -> int:
        """What one sequence's recurrent state takes in all the pools."""
        return sum(pool.slot_size * pool.element_type.itemsize for pool in self.pools)

    def unit_bytes(self, counted_by: str, block_size: int) -> int:
        """Return what one block, one window block or one slot takes in all the layers that have it."""
        if counted_by == SLOTS:
            return self.bytes_per_slot
        caches = [state for state in self.states if state.counted_by == counted_by]
        return block_size * sum(state.row_size * state.element_type.itemsize for state in caches)

    def divide_memory(self, nbytes: int, block_size: int) -> tuple[int, int]:
        """Return the blocks in every layer, and the slots, that fit in this memory together. There is always a slot."""
        slots = max(int(POOL_SHARE * nbytes) // self.bytes_per_slot, 1) if self.pools else INT32_MAX
        left = max(nbytes - slots * self.bytes_per_slot, 0)
        return left // (self.bytes_per_token * block_size) if self.states else INT32_MAX, slots

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        """Return the shape of every input and state. `sizes` has `block_size`, and any other size that is not 1."""
        inputs = {name: spec.shape(sizes) for name, spec in self.inputs.items()}
        caches = {state.name: state.shape(sizes.get(state.counted_by, 1), sizes["block_size"]) for state in self.states}
        return inputs | caches | {pool.name: pool.shape(sizes.get(SLOTS, 1)) for pool in self.pools}
