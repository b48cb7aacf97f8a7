"""The cases of CausalConv1d and GatedLinearAttention."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from kvplug.testing.backends import Backend
from kvplug.testing.inputs import Inputs, ints
from kvplug.testing.judge import check

CONV = "CausalConv1d"
LINEAR = "GatedLinearAttention"

DECODE: dict[str, Any] = {"counts": [1, 1, 1, 1], "fresh": [2]}
MIXED: dict[str, Any] = {"counts": [70, 1, 0, 2, 19, 9], "fresh": [4], "padding": 3}


def state_inputs(
    slot_shape: tuple[int, ...],
    counts: Sequence[int],
    *,
    fresh: Sequence[int] = (),
    snapshots: Sequence[int] = (),
    in_place: Mapping[int, int] | None = None,
    forks: bool = False,
    padding: int = 0,
) -> Inputs:
    """Return a pool and a step's slots. Every slot that is not read holds NaN.

    A sequence reads a slot of its own, unless it is `fresh`, and writes it after its last token or the one that
    `in_place` gives it. The tokens in `snapshots` write further slots. With `forks`, all read one slot, and
    none writes it.
    """
    rng = np.random.default_rng(2)
    bounds = [0, *accumulate(counts)]
    slots = rng.permutation(len(counts) + len(snapshots) + 2).tolist()
    state = np.full((len(slots), *slot_shape), np.nan, FLOAT32)
    mapping = np.full(bounds[-1] + padding, -1)
    shared = slots.pop()
    initial = []
    for b, count in enumerate(counts):
        own = slots.pop()
        initial.append(-1 if b in fresh else shared if forks else own)
        if count:
            mapping[(in_place or {}).get(b, bounds[b + 1] - 1)] = own
        if count and b not in fresh:
            state[initial[-1]] = rng.standard_normal(slot_shape)
    mapping[list(snapshots)] = slots[: len(snapshots)]
    indices = {"initial_state_slots": ints(initial), "state_slot_mapping": ints(mapping), "cu_seqlens_q": ints(bounds)}
    return {"state": state} | indices


def conv_inputs(
    *, channels: int = 24, taps: int = 4, dilation: int = 1, dtype: DType = FLOAT16, bias: bool = True, **step: Any
) -> Inputs:
    rng = np.random.default_rng(0)
    pool = state_inputs(((taps - 1) * dilation, channels), **step)
    rows = rng.standard_normal((len(pool["state_slot_mapping"]), channels))
    rows[pool["cu_seqlens_q"][-1] :] = np.nan
    inputs = {"input": rows.astype(dtype), "weight": rng.standard_normal((channels, taps)).astype(dtype), **pool}
    return inputs | ({"bias": rng.standard_normal(channels).astype(dtype)} if bias else {})


def linear_inputs(
    *,
    heads: tuple[int, int] = (1, 2),
    sizes: tuple[int, int] = (32, 24),
    dtype: DType = FLOAT16,
    delta_rule: bool = True,
    hard: bool = False,
    **step: Any,
) -> Inputs:
    """`heads` and `sizes` are the keys' and the values'. `hard` makes the keys alike, and the gates extreme."""
    rng = np.random.default_rng(0)
    pool = state_inputs((heads[1], *sizes), **step)
    gates = (len(pool["state_slot_mapping"]), heads[1])
    query, key = rng.standard_normal((2, gates[0], heads[0], sizes[0]))
    value = rng.standard_normal((*gates, sizes[1]))
    log_decay = -0.1 * rng.exponential(size=gates)
    beta = rng.uniform(0, 1, gates)
    if hard:
        key += 2 * rng.standard_normal(key.shape[1:])
        log_decay = rng.choice([0, -1e-4, -90, -1e30, -np.inf], gates, p=[0.6, 0.31, 0.03, 0.03, 0.03])
        beta = rng.choice([0, 1, 1.9, 2], gates)
    for array in (query, key, value, log_decay, beta):
        array[pool["cu_seqlens_q"][-1] :] = np.nan
    inputs = {"query": query.astype(dtype), "key": key.astype(dtype), "value": value.astype(dtype)}
    inputs |= {"log_decay": log_decay.astype(FLOAT32), **pool}
    return inputs | ({"beta": beta.astype(FLOAT32)} if delta_rule else {})


def convolve(backend: Backend, silu: int = 1, **shape: Any) -> None:
    check(backend, CONV, conv_inputs(**shape), silu=silu, dilation=shape.get("dilation", 1))


def attend_linearly(backend: Backend, **shape: Any) -> None:
    """Run the gated delta rule on normalised queries and keys, or Mamba-2 on plain ones."""
    attributes = {"l2_norm": 1} if shape.get("delta_rule", True) else {"scale": 1.0}
    check(backend, LINEAR, linear_inputs(**shape), **attributes)


def _cases() -> Iterator[tuple[str, Callable[[Backend], None]]]:
    steps: dict[str, dict[str, Any]] = {
        "snapshots": {"counts": [100, 12], "snapshots": [0, 1, 15, 31, 32, 63, 70, 105]},
        "a slot that is written early": {"counts": [60, 60], "in_place": {0: 0, 1: 100}, "snapshots": [1, 59, 119]},
        "chains of drafts": {"counts": [4, 11], "snapshots": [0, 1, 2, *range(4, 14)]},
        "one slot read by all": {"counts": [1, 40, 2], "forks": True},
        "a prefill where tokens equal sequences": {"counts": [0] * 19 + [20]},
        "padding alone": {"counts": [], "padding": 40},
        "no tokens": {"counts": [0]},
        "70 sequences": {"counts": [1] * 69 + [10]},
    }
    for op, case in ((CONV, convolve), (LINEAR, attend_linearly)):
        for dtype in (FLOAT32, FLOAT16, BFLOAT16):
            yield f"{op}: decode, {dtype}", partial(case, **DECODE, dtype=dtype)
            yield f"{op}: mixed step, {dtype}", partial(case, **MIXED, dtype=dtype)
        for name, step in steps.items():
            yield f"{op}: {name}", partial(case, **step)

    convolutions: dict[str, dict[str, Any]] = {
        "many channels": {"channels": 1100},
        "odd channels and 3 taps, no bias or SiLU": {"channels": 131, "taps": 3, "bias": False, "silu": 0},
        "dilation 9": {"taps": 3, "dilation": 9, "dtype": FLOAT32},
    }
    for name, shape in convolutions.items():
        yield f"{CONV}: {name}", partial(convolve, **MIXED, **shape)
    attentions: dict[str, dict[str, Any]] = {
        "sizes of Qwen3.5": {"heads": (2, 4), "sizes": (128, 128), "dtype": BFLOAT16},
        "Mamba-2": {"sizes": (128, 64), "delta_rule": False},
        "Mamba-2 with size 256, float32": {"sizes": (256, 10), "delta_rule": False, "dtype": FLOAT32},
        "alike keys and extreme gates": {"hard": True},
        "alike keys and extreme gates, float32": {"hard": True, "dtype": FLOAT32},
        "sizes 24 and 70": {"sizes": (24, 70)},
        "odd sizes": {"sizes": (13, 7), "dtype": FLOAT32},
    }
    for name, shape in attentions.items():
        yield f"{LINEAR}: {name}", partial(attend_linearly, **MIXED, **shape)


RECURRENT_CASES = dict(_cases())
