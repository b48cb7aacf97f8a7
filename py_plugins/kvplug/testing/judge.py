"""How close to the reference a result must be."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvplug.cuda.plans.attention import OPERANDS
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import BFLOAT16, INT8, Array
from kvplug.ops import OPS
from kvplug.ops.checks import check_arrays
from kvplug.testing.backends import Backend, OnGpu, reference
from kvplug.testing.inputs import Inputs

STEPS = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}


class Mismatch(AssertionError):
    """A result is wrong."""


def check(backend: Backend, op: str, inputs: Inputs, given: Inputs | None = None, **attributes: Any) -> None:
    """Run an op and compare it with the reference. The back end gets `given`, another layout of `inputs`, if set."""
    expected = reference(op, inputs, **attributes)
    outputs = backend(op, given or inputs, **attributes)
    if op == "ReshapeAndCache":
        assert_same(outputs, expected)
    elif "state_slot_mapping" in inputs:
        _assert_recurrent(outputs, expected, inputs["state_slot_mapping"])
    else:
        assert_close(outputs, expected, allowance_for(backend, op, inputs, attributes))


def allowance_for(backend: Backend, op: str, inputs: Inputs, attributes: dict[str, Any]) -> Array | float:
    return _weight_rounding(op, inputs, attributes) if op in OPERANDS and isinstance(backend, OnGpu) else 0


def assert_same(outputs: Sequence[Array], expected: Sequence[Array]) -> None:
    for index, (got, want) in enumerate(_widened(outputs, expected)):
        _assert_all(index, got, want, (got == want) | (np.isnan(got) & np.isnan(want)))


def assert_close(outputs: Sequence[Array], expected: Sequence[Array], allowance: Array | float = 0) -> None:
    """Allow float32 noise, one rounding to the output's type and, for the first output, `allowance`."""
    for index, (got, want) in enumerate(_widened(outputs, expected)):
        magnitude = np.where(np.isfinite(want), np.abs(want), 0)
        allowed = 2e-5 * magnitude.max(initial=1) + STEPS[outputs[index].dtype.name] * magnitude
        with np.errstate(invalid="ignore"):
            _assert_all(index, got, want, (got == want) | (np.abs(got - want) <= allowed + (0 if index else allowance)))


def _assert_recurrent(outputs: Sequence[Array], expected: Sequence[Array], slot_mapping: Array) -> None:
    """Compare a recurrent op's output and pool. The slots that the step does not write must keep their values."""
    output, state = outputs
    expected_output, expected_state = expected
    is_written = np.isin(np.arange(len(expected_state)), slot_mapping)
    assert_close([output, state[is_written]], [expected_output, expected_state[is_written]])
    assert_same([state[~is_written]], [expected_state[~is_written]])


def _weight_rounding(op: str, inputs: Inputs, attributes: dict[str, Any]) -> Array | float:
    """Return the most that rounding each softmax weight to 16 bits, for tensor cores, can change each output."""
    call = check_arrays(OPS[op], inputs.values(), attributes)
    if not Variant.of(op, call).uses_tensor_cores:
        return 0
    if op == "MLADecode":
        op = "XQAAttention"
        inputs, attributes = _with_value_cache(inputs, **attributes)
    name = OPERANDS[op][2]
    values = inputs[name]
    magnitudes = np.abs(np.maximum(values, -127) if values.dtype == INT8 else values)
    weighted = reference(op, inputs | {name: magnitudes}, **attributes)[0]
    return weighted.astype(np.float64) * (2**-8 if values.dtype == BFLOAT16 else 2**-11)


def _with_value_cache(
    inputs: Inputs, latent_size: int, cache_scale: float = 1, **attributes: Any
) -> tuple[Inputs, dict[str, Any]]:
    """Restate a call of MLADecode as one of XQAAttention, whose values can change without its keys."""
    (_, query), (_, cache), *indices = inputs.items()
    operands = {"query": query, "key_cache": cache, "value_cache": cache[..., :latent_size]}
    return operands | dict(indices), attributes | {"k_scales": [cache_scale], "v_scales": [cache_scale]}


def _widened(outputs: Sequence[Array], expected: Sequence[Array]) -> list[tuple[Array, Array]]:
    found, needed = ([f"{array.dtype} {list(array.shape)}" for array in side] for side in (outputs, expected))
    if found != needed:
        raise Mismatch(f"the outputs are {found}, not {needed}")
    with np.errstate(invalid="ignore"):
        return [(got.astype(np.float64), want.astype(np.float64)) for got, want in zip(outputs, expected, strict=True)]


def _assert_all(index: int, got: Array, want: Array, right: Array) -> None:
    if len(wrong := np.argwhere(~right)):
        at = tuple(wrong[0].tolist())
        raise Mismatch(f"{len(wrong)} of output {index}'s values are wrong, first at {at}: {got[at]}, not {want[at]}")
