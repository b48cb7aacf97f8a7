"""AttentionSchedule: a step's work items, computed once for all the layers of one configuration."""

from enum import IntEnum

import numpy as np

from kvplug.dtypes import INT32, INT64, Array, DType
from kvplug.ops.attention import CU_SEQLENS_Q, SEQ_LENS, WINDOW
from kvplug.ops.reshape_and_cache import SLOT_MAPPING
from kvplug.ops.schema import BATCH, CACHE, FUSED_DOMAIN, INDEX, TOKENS, Attribute, Call, Dim, Op, Tensor, TypeGroup

# A schedule's shape cannot depend on the GPU. These rows hold the work items that split-K adds.
SPARE_ROWS = 1024

LOGIT_ROWS = Tensor(
    "logit_rows",
    TypeGroup("rows", (INT64, INT32)),
    (Dim("rows"),),
    "Only its length is used. A step that wants the logits of all its tokens verifies drafts, and has no prefill.",
)
PREFIX_LENS = Tensor("prefix_lens", INDEX, (BATCH,), "Each sequence's length before the step.")


class Work(IntEnum):
    """The attention that a schedule is for."""

    KEY_VALUE = 0  # AttentionLayer's
    LATENT = 1  # LatentLayer's
    PREFIX = 2  # HybridLatentLayer's, over the latent cache
    OWN_TOKENS = 3  # HybridLatentLayer's, over the up-projected keys


def schedule_tensor(name: str, doc: str = "From AttentionSchedule, with this layer's configuration.") -> Tensor:
    return Tensor(name, TypeGroup("schedule", (INT32,)), (TOKENS + SPARE_ROWS, Dim(f"{name}_width", minimum=1)), doc)


def schedule_attributes(
    work: Work, activation: DType, cache: DType, *, num_heads: int, kv_heads: int, **sizes: int
) -> dict[str, int]:
    """Return the attributes for a layer's configuration. Layers for which they are equal can share a schedule."""
    # Each of the two queues has half of the schedule. An item is 8 words, and a tile has at least 4 rows.
    items_in_row = max(num_heads // kv_heads // 4 + 2, 8)
    return {
        "work": int(work),
        "activation_type": CACHE.dtypes.index(activation),
        "cache_type": CACHE.dtypes.index(cache),
        "num_heads": num_heads,
        "kv_heads": kv_heads,
        "schedule_width": 2 * 8 * items_in_row,
        **sizes,
    }


def reference(call: Call, *inputs: Array) -> list[Array]:
    """Return a blank schedule. Its contents only divide the work, and the layers' references do not read them."""
    return [np.zeros(call.shape(ATTENTION_SCHEDULE.outputs[0]), INT32)]


def _size(name: str, doc: str) -> Attribute:
    return Attribute(name, int, doc, minimum=1, required=True)


def _type(name: str) -> Attribute:
    return Attribute(name, int, "An index into the cache types.", minimum=0, maximum=4, required=True)


ATTENTION_SCHEDULE = Op(
    "AttentionSchedule",
    domain=FUSED_DOMAIN,
    doc=(
        "Divides a step into work items. It takes no cache, so that each cache passes through one node alone, and "
        "the layers check the lengths against their block table."
    ),
    inputs=(
        SLOT_MAPPING,
        LOGIT_ROWS,
        SEQ_LENS,
        CU_SEQLENS_Q,
        Tensor(PREFIX_LENS.name, INDEX, PREFIX_LENS.dims, "For HybridLatentLayer.", optional=True),
    ),
    outputs=(schedule_tensor("schedule", "Each queue's counts and items."),),
    attributes=(
        Attribute("work", int, "A member of `Work`.", minimum=0, maximum=int(max(Work)), required=True),
        _type("activation_type"),
        _type("cache_type"),
        _size("num_heads", "The layers' query heads."),
        _size("kv_heads", "Their KV heads."),
        _size("key_size", "Without an up-projected key's rotary part."),
        _size("value_size", "Of one head."),
        Attribute("rotary_size", int, "An up-projected key's rotary part.", default=0, minimum=0),
        Attribute("rotary_pitch", int, "The size of the cache's row that holds it.", default=0, minimum=0),
        WINDOW,
        _size("schedule_width", "The words in a row of `schedule`."),
    ),
    reference=reference,
)
