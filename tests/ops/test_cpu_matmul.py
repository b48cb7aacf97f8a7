"""The CPU's products with stored matrices, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvplug import KvplugError
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.model.step import Segment, pack_step
from kvplug.ops.cpu import Activation
from kvplug.ort.library import available_kernels
from support.matrices import ABSENT, INT4, PLAIN, RANGES, TYPES, UINT4, UINT8, Products, in_float64, stored

ROUNDING = 2e-6  # of float32 sums, as a share of the sum of the terms' magnitudes
# Around the heights of the tiles, and the counts from which rows are shared, widened and cut into chunks.
COUNTS = [1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 16, 23, 24, 25, 97, 200]
FORMS = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(TYPES),
        "inputs": st.integers(1, 200),
        "outputs": st.integers(1, 100),
        "block": st.sampled_from([32, 32, 0, 1, 6, 16, 48, 64, 128]),
        "scale": st.sampled_from(PLAIN),
        "zero_points": st.booleans(),
        "transposed": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


@pytest.fixture(params=available_kernels())
def products(request, monkeypatch):
    monkeypatch.setenv("KVPLUG_CPU_ISA", request.param)
    return Products(threads=2)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(FLOAT32)


def int8_rows(count, size):
    """Return rows that int8 holds exactly: in each block of 32, integers up to 127 times a power of two."""
    rng = np.random.default_rng(2)
    rows = rng.integers(-127, 127, (count, size), endpoint=True)
    rows[:, ::32] = rng.choice([-127, 127], rows[:, ::32].shape)
    return (rows * np.repeat(2.0 ** rng.integers(-9, 9, rows[:, ::32].shape), 32, axis=1)[:, :size]).astype(FLOAT32)


def multiply(products, weight, rows, **options):
    inputs = {"rows": rows, "norm_weight": ABSENT, "bias": ABSENT}
    return products("Linear", [weight], inputs, outputs=weight.dense.shape[1], **options)[0]


def assert_product(found, rows, weight, row_errors=0):
    """`row_errors` is how far each activation may have been moved."""
    rows = rows.astype(float)
    limit = (ROUNDING * np.abs(rows) + row_errors) @ np.abs(weight.dense)
    np.testing.assert_array_less(np.abs(found - rows @ weight.dense), limit + 1e-300)


def assert_like_reference(products, op, weights, inputs, **attributes):
    """With float32 activations the outputs are right to rounding, and with int8 ones to a hundredth."""
    expected = in_float64(op, weights, inputs, **attributes)
    for exact, tolerance in ((True, 1e-5), (False, 3e-2)):
        outputs = products(op, weights, inputs, exact=exact, **attributes)
        for found, right in zip(outputs, expected, strict=True):
            right = right.astype(float)
            np.testing.assert_allclose(found.astype(float), right, rtol=0, atol=tolerance * np.abs(right).max())


@settings(max_examples=40)
@given(form=FORMS, count=st.sampled_from(COUNTS))
def test_any_matrix_multiplies_rows_that_int8_holds(products, form, count):
    weight = stored(**form)
    rows = int8_rows(count, form["inputs"])
    assert_product(multiply(products, weight, rows), rows, weight)


@settings(max_examples=15)
@given(form=FORMS, count=st.sampled_from(COUNTS))
def test_an_activation_moves_by_at_most_half_a_step_of_its_block(products, form, count):
    weight = stored(**form)
    rows = normal(count, form["inputs"]) ** 3
    largest = np.maximum.reduceat(np.abs(rows), np.arange(0, form["inputs"], 32), axis=1)
    half_steps = np.repeat(largest, 32, axis=1)[:, : form["inputs"]] / 254
    assert_product(multiply(products, weight, rows), rows, weight, half_steps * (form["dtype"] in RANGES))
    assert_product(multiply(products, weight, rows, exact=True), rows, weight)


@pytest.mark.parametrize("dtype", RANGES, ids=str)
def test_the_largest_products_do_not_saturate(products, dtype):
    for fill in RANGES[dtype]:
        weight = stored(dtype, 96, 33, fill=fill)
        rows = np.outer(np.resize([1, -1], 25), np.ones(96)).astype(FLOAT32)
        for count in (2, 25):
            assert_product(multiply(products, weight, rows[:count]), rows[:count], weight)


@pytest.mark.parametrize("dtype", [INT4, INT8, BFLOAT16], ids=str)
def test_huge_tiny_and_broken_rows_do_not_touch_the_others(products, dtype):
    weight = stored(dtype, 70, 40)
    rows = int8_rows(7, 70) * np.float32([[1], [2**100], [2**-90], [0], [1], [1], [1]])
    rows[4:, 69] = [np.nan, np.inf, -np.inf]
    found = multiply(products, weight, rows)
    assert_product(found[:4], rows[:4], weight)
    assert not np.isfinite(found[4:]).any()


def test_rows_below_float32s_normal_range_give_no_nan(products):
    found = multiply(products, stored(INT4, 64, 32), np.full((2, 64), 1e-42, FLOAT32))
    assert np.abs(found).max() < 1e-38


@pytest.mark.parametrize("dtype", [INT4, UINT8, FLOAT8, BFLOAT16], ids=str)
def test_a_rows_bits_depend_on_no_batch_thread_count_or_packing(products, dtype):
    weight = stored(dtype, 170, 70, zero_points=dtype == UINT8)
    rows = normal(200, 170)
    whole = multiply(products, weight, rows)
    for other, count in ((Products(1), 1), (Products(3), 5), (Products(1), 13), (Products(2, packed=False), 199)):
        np.testing.assert_array_equal(multiply(other, weight, rows[-count:]), whole[-count:])


def test_more_rows_than_one_batch(products):
    weights = [stored(INT4, 9, 35), stored(INT8, 9, 35, seed=1), stored(INT4, 35, 9, seed=2)]
    rows = normal(1100, 9)
    assert_like_reference(products, "GatedMLP", weights, {"rows": rows, "norm_weight": ABSENT, "r": rows}, outputs=9)
    inputs = {"rows": rows, "norm_weight": ABSENT, "bias": normal(35), "residual": normal(1100, 35)}
    assert_like_reference(products, "Linear", weights[:1], inputs, outputs=35)
    inputs = {"rows": rows, "experts": np.arange(1100) % 7 // 6}
    assert_like_reference(products, "RoutedLinear", [weights[0], stored(INT4, 9, 35, seed=3)], inputs, outputs=35)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("last", [INT8, FLOAT16], ids=str)
def test_joined_matrices_with_a_norm_a_bias_and_a_residual_or_rotation(products, count, last):
    weights = [stored(INT4, 75, 44), stored(UINT4, 75, 22, zero_points=True), stored(last, 75, 33)]
    inputs = {"rows": normal(count, 75), "norm_weight": normal(75), "bias": normal(99)}
    assert_like_reference(products, "Linear", weights, inputs | {"r": normal(count, 99)}, outputs=99, epsilon=0.1)
    for half, heads in ((11, 3), (19, 2)):
        angles = {"cos": np.cos(normal(count, half)), "sin": np.sin(normal(count, half))}
        assert_like_reference(products, "RotaryLinear", weights, inputs | angles, outputs=99, rotated_heads=heads)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("types", [(INT4, INT8, INT4), (BFLOAT16, BFLOAT16, INT8), (INT8, INT8, FLOAT8)], ids=str)
def test_a_gated_mlp(products, activation, types):
    weights = [stored(types[0], 50, 77), stored(types[1], 50, 77, seed=1), stored(types[2], 77, 45)]
    # The gates reach the range in which an exponential overflows.
    for count, size in ((1, 1), (26, 200)):
        inputs = {"rows": normal(count, 50), "norm_weight": size * normal(50), "residual": normal(count, 45)}
        assert_like_reference(products, "GatedMLP", weights, inputs, outputs=45, activation=int(activation))


@pytest.mark.parametrize("dtype", [INT4, BFLOAT16], ids=str)
def test_each_row_meets_its_own_expert(products, dtype):
    weights = [stored(dtype, 40, 37, seed=seed) for seed in range(5)]
    inputs = {"rows": normal(150, 40), "experts": np.random.default_rng(0).choice([4, 4, 4, 4, 4, 0, 2], 150)}
    assert_like_reference(products, "RoutedLinear", weights, inputs, outputs=37)


@settings(max_examples=15)
@given(form=FORMS)
def test_an_embedding_is_a_column(products, form):
    weight = stored(**form)
    ids = np.arange(-form["outputs"], form["outputs"])
    (found,) = products("Embedding", [weight], {"ids": ids}, outputs=form["inputs"])
    np.testing.assert_allclose(found, weight.dense.T[ids], rtol=1e-7)


def layer_call(segments, has_mlp=True, hidden=40, heads=4, kv_heads=2, size=16):
    shapes = [(hidden, heads * size), (hidden, kv_heads * size), (hidden, kv_heads * size), (heads * size, hidden)]
    if has_mlp:
        shapes += [(hidden, 70), (hidden, 70), (70, hidden)]
    weights = [stored(INT8 if index % 3 else INT4, *shape, seed=index) for index, shape in enumerate(shapes)]
    step = pack_step(segments, 16).inputs()
    tokens = len(step["slot_mapping"])
    inputs = {
        "rows": normal(tokens, hidden),
        "norm_weight": normal(hidden),
        "bias": normal((heads + 2 * kv_heads) * size),
        "cos": np.cos(normal(tokens, size // 2)),
        "sin": np.sin(normal(tokens, size // 2)),
        "key_cache": normal(48, 16, kv_heads, size, seed=2),
        "value_cache": normal(48, 16, kv_heads, size, seed=3),
        **{name: step[name] for name in ("slot_mapping", "block_table", "seq_lens", "cu_seqlens_q")},
        "mlp_norm_weight": normal(hidden, seed=4) if has_mlp else ABSENT,
    }
    attributes = {"outputs": hidden, "num_heads": heads}
    return weights, inputs, attributes


MIXED = [Segment([1], 650, range(41)), Segment([1] * 40, 5, [47, 43, 45]), Segment([1, 1], 0, [42])]


@pytest.mark.parametrize("segments", [MIXED[:1], MIXED], ids=["decode", "mixed"])
@pytest.mark.parametrize(
    "has_mlp, extras", [(True, {"mlp_epsilon": 0.5}), (False, {"window": 20, "softcap": 2.0, "sinks": [1.0] * 4})]
)
def test_a_decoder_layer(products, segments, has_mlp, extras):
    weights, inputs, attributes = layer_call(segments, has_mlp)
    assert_like_reference(products, "DecoderLayer", weights, inputs, **attributes, **extras)


@pytest.mark.parametrize("kept", [[], [0], [-1, 0, 100, 100], range(183)], ids=["none", "first", "some", "all"])
def test_the_last_layer_keeps_the_rows_that_any_layer_gives(products, kept):
    weights, inputs, attributes = layer_call([Segment([1] * 180, 5, range(12)), *MIXED[2:], Segment([1], 9, [20])])
    rows = np.array(kept, np.int64)
    # First, so that what it skips cannot be left over from the other.
    found = products("LastDecoderLayer", weights, inputs | {"logit_rows": rows}, **attributes)
    output, *caches = products("DecoderLayer", weights, inputs, **attributes)
    for one, other in zip(found, [output[rows], *caches], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_the_last_layer_is_like_its_reference_and_refuses_a_row_past_the_step():
    weights, inputs, attributes = layer_call(MIXED)
    rows = np.array([40, 0, -1])
    # In these trees each token sees the earlier steps and itself.
    own = np.concatenate([np.arange(len(segment.tokens)) for segment in MIXED])
    tree_mask = (np.uint64(1) << own.astype(np.uint64)).view(np.int32).reshape(-1, 2)
    for more, window in (({}, 0), ({}, 20), ({"tree_mask": tree_mask}, 0)):
        given = inputs | {"logit_rows": rows} | more
        assert_like_reference(Products(), "LastDecoderLayer", weights, given, window=window, **attributes)
    with pytest.raises(KvplugError, match="logit_rows holds 43, but the step has 43 rows"):
        Products()("LastDecoderLayer", weights, inputs | {"logit_rows": rows + 3}, **attributes)


def attention_alone(size, past):
    """Return a prefill whose products round nothing: Q, K and V are their biases, and the projection is float32."""
    # With groups of 5 heads, a panel's window can start at an odd key.
    weights, inputs, attributes = layer_call([Segment([1] * 51, past, range(41))], has_mlp=False, heads=10, size=size)
    weights = [*(stored(INT8, *each.dense.shape, fill=0) for each in weights[:3]), stored(FLOAT32, 10 * size, 40)]
    inputs["rows"][:] = 0
    return weights, inputs, attributes | {"epsilon": 1.0}


@pytest.mark.parametrize("size, past, window", [(2, 0, 0), (16, 600, 0), (22, 301, 150), (64, 255, 7), (130, 130, 0)])
@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e12])
def test_attention_in_int16_is_right_to_a_thousandth(products, size, past, window, magnitude):
    weights, inputs, attributes = attention_alone(size, past)
    inputs["key_cache"][0, 0] *= 4  # a sink for some heads
    inputs["key_cache"][..., 1] += 5  # and a channel of outliers
    inputs["value_cache"] *= magnitude
    inputs["bias"][-2 * size :] *= magnitude
    expected, *_ = in_float64("DecoderLayer", weights, inputs, window=window, **attributes)
    found, *_ = products("DecoderLayer", weights, inputs, window=window, **attributes)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


def test_attention_in_int16_does_not_overflow_where_all_operands_agree(products):
    weights, inputs, attributes = attention_alone(64, 600)
    for name in ("bias", "cos", "key_cache", "value_cache"):
        inputs[name][:] = 1
    inputs["sin"][:] = 0
    found, *_ = products("DecoderLayer", weights, inputs, **attributes)
    np.testing.assert_allclose(found, np.ones((51, 640)) @ weights[3].dense, rtol=3e-3)


@pytest.mark.skipif("avx512bf16" not in available_kernels(), reason="needs the kernels for Zen")
@pytest.mark.parametrize("size, window", [(2, 0), (6, 0), (22, 150), (64, 0), (130, 77)])
def test_winograds_inner_product_changes_no_bit(monkeypatch, size, window):
    weights, inputs, attributes = layer_call([Segment([1] * 51, 300, range(41))], heads=10, size=size)
    # One value has nearly all of such a row's norm, so sums of two come to the end of int16.
    for name in ("bias", "key_cache", "value_cache"):
        inputs[name] **= 9
    outputs = []
    for isa in ("avx512bf16", "avx512vnni"):
        monkeypatch.setenv("KVPLUG_CPU_ISA", isa)
        outputs.append(Products()("DecoderLayer", weights, inputs, window=window, **attributes)[0])
    assert np.isfinite(outputs[0]).all()
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("cache", ["key_cache", "value_cache"])
def test_attention_in_int16_keeps_a_nan(products, cache):
    weights, inputs, attributes = attention_alone(16, 100)
    inputs[cache][2, 3, 0, 5] = np.nan
    assert np.isnan(products("DecoderLayer", weights, inputs, **attributes)[0]).all()


@pytest.mark.parametrize(
    "name, value, message",
    [("slot_mapping", 48 * 16, "slot_mapping"), ("block_table", 48, "block_table"), ("seq_lens", 999, "seq_lens")],
)
def test_a_decoder_layer_refuses_a_bad_index(name, value, message):
    weights, inputs, attributes = layer_call(MIXED)
    inputs[name].flat[0] = value
    with pytest.raises(KvplugError, match=message):
        Products()("DecoderLayer", weights, inputs, **attributes)


@pytest.mark.parametrize(
    "op, inputs, outputs, message",
    [
        ("Embedding", {"ids": np.array([5])}, 8, "ids holds 5, but the table has 5 rows"),
        ("Embedding", {"ids": np.array([-6])}, 8, "ids holds -6"),
        ("RoutedLinear", {"rows": normal(1, 8), "experts": np.array([1])}, 5, "experts holds 1"),
        ("Linear", {"rows": normal(1, 9), "n": ABSENT, "b": ABSENT}, 5, "inputs is 9, but must be 8"),
        ("Linear", {"rows": normal(1, 8), "n": ABSENT, "b": ABSENT}, 6, "outputs is 6, but must be 5"),
        ("Linear", {"rows": normal(1, 8), "n": ABSENT, "b": normal(4)}, 5, "bias is 4, but must be 5"),
    ],
)
def test_what_does_not_fit_the_matrix_is_refused(op, inputs, outputs, message):
    with pytest.raises(KvplugError, match=message):
        Products()(op, [stored(INT4, 8, 5)], inputs, outputs=outputs)


def test_no_rows_give_no_results():
    assert multiply(Products(), stored(INT4, 8, 5), normal(0, 8)).shape == (0, 5)
