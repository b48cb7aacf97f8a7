"""Rounding a matrix, compensating for its errors, and sharing out the size budget."""

import numpy as np
import pytest

from kvplug.dtypes import BFLOAT16, FLOAT16
from kvplug_export.quantisation.compensation import PANEL, Compensator, Multiplier
from kvplug_export.quantisation.rounding import FP8_COLUMNS, INT4_BLOCKS, INT8_BLOCKS, INT8_COLUMNS, round_to_nearest
from kvplug_export.quantisation.weights import most_sensitive

pytestmark = pytest.mark.fast


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def output_error(activations, matrix, quantised):
    return np.linalg.norm(activations @ (quantised.dequantise() - matrix)) / np.linalg.norm(activations @ matrix)


@pytest.mark.parametrize("scale_dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("to", [INT8_BLOCKS, INT8_COLUMNS, FP8_COLUMNS], ids=["blocks", "columns", "fp8"])
def test_8_bit_scales_are_positive_and_nothing_is_clipped(to, scale_dtype):
    matrix = normal(64, 6) * np.float32([0, 1e-9, 1e-5, 0.02, 1, 3e4])
    quantised = round_to_nearest(matrix, to, scale_dtype)
    scales = quantised.scales.astype(np.float32).repeat(quantised.block_size, axis=0)
    assert (scales > 0).all()
    half_step = np.maximum(np.abs(matrix) / 16, scales / 1024) if to == FP8_COLUMNS else scales / 2
    assert (np.abs(quantised.dequantise() - matrix) <= 1.001 * half_step).all()


def test_the_search_for_int4_scales_beats_the_largest_magnitude():
    matrix = normal(32, 500)
    scales = np.abs(matrix).max(axis=0) / 7
    plain = np.rint(matrix / scales) * scales
    searched = round_to_nearest(matrix, INT4_BLOCKS, FLOAT16).dequantise()
    assert np.linalg.norm(searched - matrix) < 0.88 * np.linalg.norm(plain - matrix)


def test_compensation_lowers_the_error_on_other_tokens_despite_a_massive_first_one():
    inputs = PANEL + 64
    activations = normal(3000, 40, seed=1) @ normal(40, inputs, seed=2) + normal(3000, inputs, seed=3)
    activations[0, 5] = 1e4
    matrix = normal(inputs, 24)
    compensated = Compensator(activations[:2000], Multiplier()).quantise(matrix, FLOAT16)
    plain = round_to_nearest(matrix, INT4_BLOCKS, FLOAT16)
    unseen = activations[2000:]
    assert output_error(unseen, matrix, compensated) < 0.6 * output_error(unseen, matrix, plain)


@pytest.mark.parametrize("activations", [normal(0, 64), normal(3, 64), 0 * normal(50, 64)], ids=["none", "3", "zeros"])
def test_an_expert_that_the_text_hardly_uses_is_no_worse_than_plainly_rounded(activations):
    matrix = normal(64, 200, seed=1)
    matrix[:32, 0] = 0
    compensated = Compensator(activations, Multiplier()).quantise(matrix, FLOAT16)
    plain = round_to_nearest(matrix, INT4_BLOCKS, FLOAT16)
    unseen = normal(500, 64, seed=2)
    assert output_error(unseen, matrix, compensated) < 1.03 * output_error(unseen, matrix, plain)


@pytest.mark.parametrize(
    "bits, chosen", [(4.5, []), (4.9, ["small"]), (5.7, ["small", "harmless"]), (8.5, ["small", "large", "harmless"])]
)
def test_the_budget_goes_to_the_most_harm_for_the_size(bits, chosen):
    sizes = {"large": 70, "small": 10, "harmless": 20}
    assert most_sensitive({"large": 3.0, "small": 1.0, "harmless": 0.0}, sizes, bits) == chosen
