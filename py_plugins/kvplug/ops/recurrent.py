"""What the recurrent ops share: a pool of states, and the slots that a step reads and writes."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

from kvplug.dtypes import Array
from kvplug.ops.indices import check_bounds, check_state_slots
from kvplug.ops.schema import BATCH, INDEX, TOKENS, Call, Tensor

INITIAL_STATE_SLOTS = Tensor(
    "initial_state_slots",
    INDEX,
    (BATCH,),
    "The slot of each sequence's state before this step. Negative: it starts from zeros.",
)
STATE_SLOT_MAPPING = Tensor(
    "state_slot_mapping", INDEX, (TOKENS,), "The slot that receives the state after each token. Negative: none."
)

# (token, the state before it) -> its output, and the state after it
Advance = Callable[[int, Array], tuple[Array, Array]]


def check_indices(call: Call, indices: Mapping[str, Array]) -> None:
    bounds = indices["cu_seqlens_q"]
    check_bounds("cu_seqlens_q", bounds, call.known_sizes["tokens"])
    check_state_slots(
        indices["initial_state_slots"], indices["state_slot_mapping"], bounds, call.known_sizes["num_slots"]
    )


def exact_recurrence(
    call: Call, advance: Advance, pool: Array, initial_slots: Array, slot_mapping: Array, cu_seqlens_q: Array
) -> list[Array]:
    """Run each sequence in float64, a token at a time. Return the output and the written pool."""
    output = np.zeros(np.array(call.outputs[0].shape))
    written = pool.copy()
    for slot, (first, end) in zip(initial_slots.tolist(), pairwise(cu_seqlens_q.tolist()), strict=True):
        if first == end:
            continue
        state = np.zeros(pool.shape[1:]) if slot < 0 else pool[slot].astype(np.float64)
        for token in range(first, end):
            output[token], state = advance(token, state)
            if slot_mapping[token] >= 0:
                written[slot_mapping[token]] = state
    return [output, written]
