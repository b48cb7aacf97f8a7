"""What the fused layers share, and the parts that they take from the stored ops."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvplug.dtypes import Array
from kvplug.ops import reshape_and_cache
from kvplug.ops.attention import BLOCK_TABLE, CU_SEQLENS_Q, SEQ_LENS
from kvplug.ops.checks import check_arrays
from kvplug.ops.fused.attention_schedule import LOGIT_ROWS, schedule_tensor
from kvplug.ops.indices import check_paged_step
from kvplug.ops.schema import Attribute, Call, Op

STEP_INPUTS = (
    reshape_and_cache.SLOT_MAPPING,
    LOGIT_ROWS,
    SEQ_LENS,
    CU_SEQLENS_Q,
    BLOCK_TABLE,
    schedule_tensor("schedule"),
)


def attributes_of(op: Op, *names: str) -> tuple[Attribute, ...]:
    declared = {attribute.name: attribute for attribute in op.attributes}
    return tuple(declared[name] for name in names)


def check_indices(call: Call, indices: Mapping[str, Array]) -> None:
    reshape_and_cache.check_indices(call, indices)
    check_paged_step(replace(call, attributes={"causal": 1, "window": 0, **call.attributes}), indices)


def stored_reference(op: Op, inputs: list[Array | None], attributes: Mapping[str, Any]) -> list[Array]:
    """Run a stored op's reference with those of the attributes that it has. Absent inputs are None."""
    arrays = [array for array in inputs if array is not None]
    own = {attribute.name: attributes.get(attribute.name) for attribute in op.attributes}
    return op.reference(check_arrays(op, arrays, own), *arrays)
