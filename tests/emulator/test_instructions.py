"""Single instructions against NumPy, ml_dtypes and Python's integers."""

import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from emulator.harness import DriverError, launch, load_kernel

COUNT = 512
BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{name}{bits}") for kind, name in [("s", "int"), ("u", "uint")] for bits in (16, 32, 64)
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # overflows and NaNs are the point


def evaluate(code, result_type, *inputs):
    """Runs `code` on each element, with the inputs in a, b and c and the result in d. p and q are free predicates."""
    result = np.zeros(len(inputs[0]), result_type)
    arrays = dict(zip("dabc", (result, *inputs), strict=False))
    access = {name: f"b{8 * array.itemsize}" for name, array in arrays.items()}
    setup = "".join(
        f""".reg .b{max(16, 8 * array.itemsize)} {name};
        ld.param.u64 address, [{name}_array];
        mad.wide.u32 address, index, {array.itemsize}, address;
        {f"ld.global.{access[name]} {name}, [address];" if name != "d" else ""}"""
        for name, array in reversed(arrays.items())
    )
    ptx = f""".version 8.7
        .target sm_90
        .address_size 64
        .visible .entry kernel({", ".join(f".param .u64 {name}_array" for name in arrays)}) {{
          .reg .b32 index; .reg .b64 address; .reg .pred p, q;
          mad.lo.u32 index, %ctaid.x, 32, %tid.x;
          {setup}
          {code};
          st.global.{access["d"]} [address], d;
        }}"""
    launch(load_kernel(ptx.encode()), *arrays.values(), grid=len(result) // 32)
    return result


def samples(dtype, seed):
    """Every pair of edge cases across seeds 0 and 1, and then random bits of every magnitude."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = np.array(
            [value % (1 << limits.bits) for value in (0, 1, 2, -1, -2, 31, limits.min, limits.max)], np.uint64
        )
        values = random.integers(limits.min, limits.max, COUNT, dtype) >> random.integers(0, limits.bits, COUNT, dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        edges = np.array([0, -0.0, 2.5, np.inf, -np.inf, np.nan, limits.smallest_subnormal, limits.max], np.float64)
        values = (random.standard_normal(COUNT) * 2.0 ** random.integers(-12, 12, COUNT)).astype(dtype)
    values[:64] = (np.tile(edges, 8) if seed % 2 else np.repeat(edges, 8)).astype(dtype)
    return values


def check_integers(code, result_type, function, *inputs):
    modulus = 1 << 8 * np.dtype(result_type).itemsize
    expected = [function(*values) % modulus for values in zip(*(array.tolist() for array in inputs), strict=True)]
    assert [value % modulus for value in evaluate(code, result_type, *inputs).tolist()] == expected, code


def assert_same_floats(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_arithmetic(name):
    dtype, bits = INTEGERS[name], int(name[1:])
    a, b, c = (samples(dtype, seed) for seed in range(3))
    binary = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
    for opcode, function in {**binary, "mul.hi": lambda x, y: x * y >> bits}.items():
        check_integers(f"{opcode}.{name} d, a, b", dtype, function, a, b)
    for opcode, function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        check_integers(f"{opcode}.b{bits} d, a, b", dtype, function, a, b)
    check_integers(f"not.b{bits} d, a", dtype, operator.invert, a)
    check_integers(f"mad.lo.{name} d, a, b, c", dtype, lambda x, y, z: x * y + z, a, b, c)
    if bits < 64:
        wide = INTEGERS[f"{name[0]}{2 * bits}"]
        check_integers(f"mul.wide.{name} d, a, b", wide, operator.mul, a, b)
        check_integers(f"mad.wide.{name} d, a, b, c", wide, lambda x, y, z: x * y + z, a, b, samples(wide, 2))
    if name[0] == "s":
        check_integers(f"abs.{name} d, a", dtype, abs, a)
        check_integers(f"neg.{name} d, a", dtype, operator.neg, a)

    b[b == 0] = 3
    check_integers(f"div.{name} d, a, b", dtype, lambda x, y: int(Fraction(x, y)), a, b)
    check_integers(f"rem.{name} d, a, b", dtype, lambda x, y: x - y * int(Fraction(x, y)), a, b)

    counts = np.arange(COUNT, dtype=np.uint32) % 71
    check_integers(f"shl.b{bits} d, a, b", dtype, operator.lshift, a, counts)
    check_integers(f"shr.{name} d, a, b", dtype, operator.rshift, a, counts)

    for opcode in ("lt", "le", "gt", "ge", "eq", "ne"):
        check_integers(f"setp.{opcode}.{name} p, a, b; selp.u32 d, 1, 0, p", np.int32, getattr(operator, opcode), a, b)


@pytest.mark.parametrize("name", ["s32", "u32", "s64", "u64"])
def test_bit_fields(name):
    dtype, bits = INTEGERS[name], int(name[1:])
    a, b = samples(dtype, 0), samples(dtype, 1)
    positions, lengths = np.random.default_rng(0).integers(0, 70, (2, COUNT), np.uint32)

    def text(value):
        return f"{value % (1 << bits):0{bits}b}"

    def extract(value, position, length):
        field = value >> position & (1 << length) - 1
        return field - (1 << length) if name[0] == "s" and length and field >> length - 1 else field

    check_integers(f"bfe.{name} d, a, b, c", dtype, extract, a, positions, lengths)
    check_integers(f"bfi.b{bits} d, a, b, 27, 9", dtype, lambda x, y: y & ~(511 << 27) | (x & 511) << 27, a, b)
    check_integers(f"popc.b{bits} d, a", np.int32, lambda x: text(x).count("1"), a)
    check_integers(f"clz.b{bits} d, a", np.int32, lambda x: bits - len(text(x).lstrip("0")), a)
    check_integers(f"brev.b{bits} d, a", dtype, lambda x: int(text(x)[::-1], 2), a)
    check_integers(f"bfind.{name} d, a", np.int32, lambda x: max(x, ~x).bit_length() - 1, a)


def permute(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    chosen = [(source[selectors >> 4 * index & 7], selectors >> 4 * index & 8) for index in range(4)]
    return int.from_bytes([255 * (byte > 127) if sign else byte for byte, sign in chosen], "little")


@pytest.mark.parametrize(
    ("code", "function"),
    [
        ("prmt.b32 d, a, b, c", permute),
        ("lop3.b32 d, a, b, c, 0xea", lambda a, b, c: a & b | c),
        ("lop3.b32 d, a, b, c, 0x1c", lambda a, b, c: ~a & b | a & ~b & ~c),
        ("shf.l.wrap.b32 d, a, b, c", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 d, a, b, c", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("bmsk.clamp.b32 d, a, b", lambda a, b, c: (1 << min(b, 32)) - 1 << min(a, 32)),
        ("{ .reg .b16 x, y; mov.b32 {x, y}, a; mov.b32 d, {y, x}; }", lambda a, b, c: a << 16 | a >> 16),
        (
            "{ .reg .b64 x; mov.b64 x, {a, b}; { .reg .b32 a; mov.b64 {_, a}, x; } add.u32 d, a, c; }",
            lambda a, b, c: a + c,
        ),
        (
            "{ .reg .b128 w; .reg .b64 x; mov.b64 x, {a, b}; mov.b128 w, {0, x}; mov.b128 {_, _, _, d}, w; }",
            lambda a, b, c: b,
        ),
        ("setp.lo.u32 q, b, c; setp.hi.and.u32 _|p, a, b, !q; selp.u32 d, 1, 0, p", lambda a, b, c: a <= b >= c),
        ("set.ge.u32.u32 d, a, b", lambda a, b, c: -(a >= b)),
        ("mov.b32 d, a; setp.lt.u32 p, a, b; @!p mov.b32 d, c", lambda a, b, c: a if a < b else c),
        ("cvt.s32.s8 d, a", lambda a, b, c: (a + 128) % 256 - 128),
        ("cvt.sat.s8.u32 d, a", lambda a, b, c: min(a, 127)),
    ],
)
def test_word_instructions(code, function):
    check_integers(code, np.uint32, function, *(samples(np.uint32, seed) for seed in range(3)))


def rounded(exact, dtype, mode):
    """The neighbour of a Fraction, among a type's finite values, that a rounding mode picks."""
    near = dtype(float(exact))
    candidates = [np.nextafter(near, dtype(-np.inf)), near, np.nextafter(near, dtype(np.inf))]
    errors = [(Fraction(float(value)) - exact, value) for value in candidates if np.isfinite(value)]
    if mode == "rn":
        return min(errors, key=lambda pair: (abs(pair[0]), pair[1].tobytes()[0] & 1))[1]
    up = mode == "rp" or (mode == "rz" and exact < 0)
    return min((abs(error), value) for error, value in errors if error == 0 or (error > 0) == up)[1]


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
def test_rounding(mode):
    a, b, c = (samples(np.float32, seed)[64:] for seed in range(3))
    x, y, z = (np.array([Fraction(value) for value in array.tolist()]) for array in (a, b, c))
    wide = samples(np.int64, 0)
    cases = [
        ("add.{}.f32 d, a, b", np.float32, x + y, a, b),
        ("mul.{}.f32 d, a, b", np.float32, x * y, a, b),
        ("div.{}.f32 d, a, b", np.float32, x / y, a, b),
        ("fma.{}.f32 d, a, b, c", np.float32, x * y + z, a, b, c),
        ("cvt.{}.f16.f32 d, a", np.float16, x, a),
        ("cvt.{}.bf16.f32 d, a", BF16, x, a),
        ("cvt.{}.f32.s64 d, a", np.float32, map(Fraction, wide.tolist()), wide),
        ("cvt.{}.f64.s64 d, a", np.float64, map(Fraction, wide.tolist()), wide),
    ]
    for code, dtype, exact, *inputs in cases:
        expected = np.array([rounded(value, dtype, mode) for value in exact], dtype)
        np.testing.assert_array_equal(evaluate(code.format(mode), dtype, *inputs), expected, code)


@pytest.mark.parametrize(("mode", "whole"), [("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)])
def test_floats_become_integers(mode, whole):
    a = samples(np.float32, 0)
    assert_same_floats(evaluate(f"cvt.{mode}.f32.f32 d, a", np.float32, a), whole(a))
    for name, dtype in [("sat.s8", np.int8), ("s32", np.int32), ("u32", np.uint32)]:
        expected = np.nan_to_num(whole(a).astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        np.testing.assert_array_equal(evaluate(f"cvt.{mode}.{name}.f32 d, a", dtype, a), expected)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", BF16), ("e4m3", E4M3), ("e5m2", E5M2)])
def test_narrow_floats(name, dtype):
    size = np.dtype(dtype).itemsize
    every = np.arange(1 << 8 * size, dtype=f"u{size}").view(dtype)
    if size == 2:
        assert_same_floats(evaluate(f"cvt.f32.{name} d, a", np.float32, every), every)
    else:
        assert_same_floats(
            evaluate(f"cvt.rn.f16x2.{name}x2 d, a", np.uint32, every.view(np.uint16)).view(np.float16), every
        )

    # Every tie between neighbours, and the values beside it.
    ties = ((every.astype(np.float64) + np.roll(every, 1).astype(np.float64)) / 2).astype(np.float32)
    values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), samples(np.float32, 0)])
    limit = float(ml_dtypes.finfo(dtype).max)
    for modifier, expected in {".satfinite": values.clip(-limit, limit), "": values}.items():
        if modifier or size == 2:
            pairs = evaluate(
                f"cvt.rn{modifier}.{name}x2.f32 d, a, b", f"u{2 * size}", values[1::2].copy(), values[::2].copy()
            )
            assert_same_floats(pairs.view(dtype), expected.astype(dtype))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("f16x2", np.float16), ("bf16x2", BF16), ("f32", np.float32), ("f32x2", np.float32), ("f64", np.float64)],
)
def test_float_arithmetic(name, dtype):
    a, b = samples(dtype, 0), samples(dtype, 1)
    packed = f"u{a.itemsize * (1 + name.endswith('x2'))}"

    def result(code):
        return evaluate(code, packed, a.view(packed), b.view(packed)).view(dtype)

    for opcode, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
        assert_same_floats(result(f"{opcode}.rn.{name} d, a, b"), function(a, b))
    for opcode, function in {"min": np.fmin, "max": np.fmax, "max.NaN": np.maximum}.items():
        np.testing.assert_array_equal(
            result(f"{opcode}.{name} d, a, b").astype(float), function(a.astype(float), b.astype(float))
        )
    assert_same_floats(result(f"neg.{name} d, a"), -a)
    if dtype != np.float64:
        wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
        assert_same_floats(result(f"fma.rn.{name} d, a, b, a"), (wide_a * wide_b + wide_a).astype(dtype))


def flushed(values):
    return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)


@pytest.mark.parametrize(
    ("code", "function"),
    [
        ("mul.ftz.f32 d, a, b", lambda a, b: flushed(flushed(a) * flushed(b))),
        ("add.sat.f32 d, a, b", lambda a, b: np.nan_to_num(a + b).clip(0, 1)),
        ("cvt.sat.f32.f32 d, a", lambda a, b: np.nan_to_num(a).clip(0, 1)),
        ("copysign.f32 d, a, b", lambda a, b: np.copysign(b, a)),
        ("abs.f32 d, a", lambda a, b: abs(a)),
        ("max.f32 d, a, b, 0f3F800000", lambda a, b: np.fmax(np.fmax(a, b), 1)),
        ("div.full.f32 d, a, b", np.divide),
        ("div.approx.f32 d, a, b", lambda a, b: np.where(abs(b) > 2.0**126, a * 0, a / b)),
        ("rcp.approx.ftz.f32 d, a", lambda a, b: flushed(1 / flushed(a))),
        ("sqrt.rn.f32 d, a", lambda a, b: np.sqrt(a)),
        ("rsqrt.approx.f32 d, a", lambda a, b: 1 / np.sqrt(a)),
        ("ex2.approx.ftz.f32 d, a", lambda a, b: flushed(np.exp2(a))),
        ("lg2.approx.f32 d, a", lambda a, b: np.log2(a)),
        ("tanh.approx.f32 d, a", lambda a, b: np.tanh(a)),
        ("{ .reg .b16 h; cvt.rn.f16.f32 h, a; add.f32.f16 d, h, b; }", lambda a, b: a.astype(np.float16) + b),
        ("setp.le.f32 p, a, b; selp.f32 d, 1.0, 0.0, p", operator.le),
        ("setp.ne.f32 p, a, b; selp.f32 d, 1.0, 0.0, p", lambda a, b: (a < b) | (a > b)),
        ("set.neu.f32.f32 d, a, b", operator.ne),
        ("set.gtu.f32.f32 d, a, b", lambda a, b: ~(a <= b)),
        ("set.nan.f32.f32 d, a, b", lambda a, b: np.isnan(a) | np.isnan(b)),
    ],
)
def test_single_precision(code, function):
    a, b = samples(np.float32, 0), samples(np.float32, 1)
    np.testing.assert_allclose(evaluate(code, np.float32, a, b), function(a, b), rtol=3e-7)


def test_negative_zero_is_the_smaller():
    zeros = np.tile(np.float32([0, -0.0]), 16)
    assert np.signbit(evaluate("min.f32 d, a, b", np.float32, zeros, -zeros)).all()
    assert not np.signbit(evaluate("max.f32 d, a, b", np.float32, zeros, -zeros)).any()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("frobnicate.b32 d, a", "unknown instruction"),
        ("add.cc.u32 d, a, a", "unknown modifier .cc"),
        ("prmt.b32.f4e d, a, a, a", "unknown modifier .f4e"),
        ("fence.proxy.async.global", "unknown modifier .global"),
        ("add.u32 d, a", "too few operands"),
        ("add.u32 d, a, a, a", "too many operands"),
        ("add.u64 d, a, a", "d is too narrow"),
        ("mov.u32 d, %clock", "'%clock' is neither a declared name nor a number"),
    ],
)
def test_what_is_unknown_fails_the_load_even_if_it_never_runs(code, reason):
    with pytest.raises(DriverError, match=f"INVALID_PTX: {reason} in `{code}`"):
        evaluate(f"ret; {code}", np.uint32, samples(np.uint32, 0))
