"""Hypothesis strategies for valid calls of the ops."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, QUANTISED_RANGE
from kvplug.ops import OPS
from kvplug.ops.schema import INT32_MAX
from kvplug.testing.cases import TYPE_PAIRS
from kvplug.testing.inputs import attention_inputs, mla_decode_inputs, mla_prefill_inputs, write_inputs
from kvplug.testing.recurrent_cases import CONV, LINEAR, conv_inputs, linear_inputs

ATTENTION_OPS = ("XQAAttention", "MLAPrefill", "MLADecode")
RECURRENT_OPS = (CONV, LINEAR)
# CUDA compiles a kernel for each choice of types and tensor-core sizes. The self-test has compiled these.
COMPILED_SIZES = {"XQAAttention": (64, 64), "MLAPrefill": (128, 64, 128, 512), "MLADecode": (512, 64)}
ANY_SIZES = {
    "XQAAttention": st.tuples(st.integers(1, 70), st.integers(1, 70)),
    "MLAPrefill": st.tuples(st.integers(1, 70), st.integers(1, 40), st.integers(1, 70), st.integers(0, 20)),
    "MLADecode": st.tuples(st.integers(1, 70) | st.just(400), st.integers(0, 20)),
}


@dataclass(frozen=True)
class DrawnCall:
    op: str
    inputs: dict
    attributes: dict

    def on(self, backend):
        """A back end writes caches in place, so it gets copies."""
        return backend(self.op, {name: array.copy() for name, array in self.inputs.items()}, **self.attributes)

    def given(self, **inputs):
        return replace(self, inputs=self.inputs | inputs)

    def having(self, **attributes):
        """None removes an attribute."""
        merged = self.attributes | attributes
        return replace(self, attributes={name: value for name, value in merged.items() if value is not None})

    def _repr_pretty_(self, printer, _):
        """How Hypothesis shows a failing call."""
        shown = {
            name: array.tolist() if array.ndim == 1 else f"{array.dtype} {list(array.shape)}"
            for name, array in self.inputs.items()
        }
        printer.text(f"{self.op}({shown}, {self.attributes})")


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def attention_calls(draw, op, *, compiled=False, longest=300, trees=True, windows=True):
    """With `compiled`, it needs few CUDA kernels beyond the self-test's."""
    if compiled:
        dtype = cache = draw(one_of(FLOAT16, FLOAT32))
    else:
        dtype, cache = draw(one_of(*TYPE_PAIRS, *[(FLOAT8, FLOAT8), (FLOAT8, INT8)] * (op == "MLAPrefill")))
    sizes = draw(st.just(COMPILED_SIZES[op]) if compiled and dtype == FLOAT16 else ANY_SIZES[op])
    causal = draw(one_of(1, 1, 1, 0))
    window = causal * windows * draw(one_of(0, 0, 1, 2, 5, 100, INT32_MAX))
    counts = draw(st.lists(one_of(2, 0, 1, 1, 7, 33, 70), min_size=1, max_size=4))
    counts = [min(count, longest // 2) for count in counts]
    holds_queries = causal and op != "MLAPrefill"
    lengths = [draw(st.integers(0, longest)) + count * (holds_queries or draw(st.booleans())) for count in counts]
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 5))
    words = causal * trees * draw(st.integers(0, 3))
    shape = {"dtype": dtype, "cache": cache, "window": window}
    shape |= {"block_size": draw(st.integers(1, 40)), "padding": draw(st.integers(0, 2))}
    attributes = {"causal": causal, "window": window, "return_lse": 1, "scale": draw(one_of(0.1, 0.03, -0.2, 0.0))}
    stored_scale = 0.03 if cache in QUANTISED_RANGE else 1.0

    if op == "XQAAttention":
        heads = (kv_heads * group, kv_heads)
        inputs = attention_inputs(lengths, counts, heads=heads, sizes=sizes, tree_words=words, **shape)
        attributes["softcap"] = draw(one_of(0.0, 2.0))
        attributes["sinks"] = draw(one_of(None, np.linspace(-3, 6, heads[0]).tolist()))
        attributes |= draw(_cache_scales(cache, kv_heads))
    elif op == "MLAPrefill":
        offsets = draw(st.none() | st.tuples(*(st.integers(0, 70 if length else 0) for length in lengths)))
        heads = (kv_heads * min(group, 3), kv_heads)
        inputs = mla_prefill_inputs(lengths, counts, offsets=offsets, heads=heads, sizes=sizes, **shape)
        attributes["cache_scale"] = stored_scale
        attributes |= {"q_scale": 0.7, "k_scale": 1.2, "v_scale": 3.0} if dtype == FLOAT8 else {}
    else:
        heads = kv_heads * group
        inputs = mla_decode_inputs(lengths, counts, heads=heads, size=sum(sizes), tree_words=words, **shape)
        attributes |= {"latent_size": sizes[0], "cache_scale": stored_scale}
    if op != "MLADecode" and draw(st.booleans()):
        attributes["scale"] = None
    return DrawnCall(op, inputs, {}).having(**attributes)


@st.composite
def write_calls(draw):
    dtype, cache = draw(one_of(*TYPE_PAIRS))
    tokens, heads = draw(one_of(5, 0, 1, 40)), draw(st.integers(1, 4))
    sizes = draw(st.tuples(*[st.integers(1, 70) | one_of(16, 64)] * 2))
    block_size = draw(st.integers(1, 20))
    inputs = write_inputs(tokens, heads=heads, sizes=sizes, block_size=block_size, dtype=dtype, cache=cache)
    inputs["slot_mapping"][1 :: draw(st.integers(2, 9))] = draw(one_of(-1, -(2**31)))
    if draw(st.booleans()):
        return DrawnCall("ReshapeAndCache", inputs, draw(_cache_scales(cache, heads)))
    del inputs["value"], inputs["value_cache"]
    return DrawnCall("ReshapeAndCache", inputs, {"has_value": 0, **draw(_cache_scales(cache, heads, "k"))})


@st.composite
def merge_calls(draw):
    """Some rows of each side are empty, and hold NaN."""
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(one_of(FLOAT32, FLOAT16, BFLOAT16))
    rows, size = (draw(one_of(5, 0, 1, 40)), draw(st.integers(1, 4))), draw(st.integers(1, 70) | one_of(64, 512))
    middle, spread, inputs = draw(one_of(0, 200, -200)), draw(one_of(3, 0, 100)), {}
    for side in "ab":
        output, lse = rng.standard_normal((*rows, size)), rng.normal(middle, spread, rows)
        empty = rng.random(rows) < 0.3
        output[empty], lse[empty] = np.nan, -np.inf
        inputs |= {f"output_{side}": output.astype(dtype), f"lse_{side}": lse.astype(FLOAT32)}
    return DrawnCall("MergeAttention", inputs, {})


@st.composite
def recurrent_calls(draw, op, *, compiled=False, longest=300):
    """With `compiled`, it has the types and sizes of the self-test's CUDA kernels."""
    counts = draw(st.lists(one_of(2, 0, 1, 1, 7, 16, 17, 33, 70), min_size=1, max_size=4))
    counts = [min(count, longest // 2) for count in counts]
    lasts = np.cumsum(counts) - 1
    inner = [token for token in range(sum(counts)) if token not in lasts]
    step = {
        "counts": counts,
        "fresh": draw(st.sets(st.integers(0, len(counts) - 1))),
        "snapshots": draw(st.lists(one_of(*inner), max_size=3, unique=True)) if inner else [],
        "forks": draw(one_of(False, False, True)),
        "padding": draw(st.integers(0, 2)),
        "dtype": draw(one_of(FLOAT32, FLOAT16, BFLOAT16)),
    }
    if op == CONV:
        shape = {"dilation": 1}
        if not compiled:
            shape["channels"] = draw(st.integers(1, 70) | one_of(512, 513))
            shape |= {"taps": draw(st.integers(2, 7)), "dilation": draw(one_of(1, 1, 2, 5))}
        inputs = conv_inputs(bias=draw(st.booleans()), **shape, **step)
        attributes = {"silu": draw(one_of(1, 0)), "dilation": shape["dilation"]}
    else:
        key_heads = draw(st.integers(1, 3))
        shape = {"heads": (key_heads, key_heads * draw(st.integers(1, 3))), "hard": draw(one_of(False, False, True))}
        delta_rule = compiled or draw(st.booleans())
        if not compiled:
            shape["sizes"] = draw(st.tuples(*[st.integers(1, 70) | one_of(16, 64, 80)] * 2))
        inputs = linear_inputs(delta_rule=delta_rule, **shape, **step)
        # The delta rule diverges unless its keys are normalised.
        attributes = {"l2_norm": int(delta_rule or draw(st.booleans())), "scale": draw(one_of(None, 1.0, -0.2, 0.0))}
    if sum(counts) and draw(one_of(False, False, True)):
        inputs["state_slot_mapping"][sum(counts) - 1] = draw(one_of(-1, -(2**31)))
    return DrawnCall(op, inputs, {}).having(**attributes)


@st.composite
def calls(draw, op, **options):
    """Of any op, with inputs that may lie inside larger buffers. The options are those of `attention_calls`."""
    others = {"ReshapeAndCache": write_calls(), "MergeAttention": merge_calls()}
    others |= {name: recurrent_calls(name, **options) for name in RECURRENT_OPS}
    call = draw(others[op] if op in others else attention_calls(op, **options))
    for tensor in OPS[op].inputs:
        if tensor.strided_by and tensor.name in call.inputs and draw(st.booleans()):
            call = draw(_scattered(call, tensor))
    return call


@st.composite
def _scattered(draw, call, tensor):
    """Tokens or heads may come first, with gaps of NaN. With a stride of 0, all of them share one row."""
    rows = call.inputs[tensor.name]
    tokens, heads, size = rows.shape
    offset, pitch, gap = draw(one_of(0, 3, 16)), size + draw(one_of(0, 1, 16)), draw(one_of(0, 1, 16))
    strides = draw(one_of((heads * pitch + gap, pitch), (pitch, tokens * pitch + gap), (pitch, 0), (0, pitch)))
    t, h, d = np.ogrid[:tokens, :heads, :size]
    places = offset + t * strides[0] + h * strides[1] + d
    buffer = np.full((tokens, places.max(initial=0) // max(tokens, 1) + 1), np.nan, rows.dtype)
    buffer.reshape(-1)[places] = np.nan_to_num(rows.astype(FLOAT32))  # padding may share a real token's row
    attributes = {f"{tensor.strided_by}_strides": [*strides, 1], f"{tensor.strided_by}_offset": offset}
    return call.given(**{tensor.name: buffer}).having(**attributes, num_heads=heads if tensor.name == "query" else None)


def _cache_scales(cache, heads, sides="kv"):
    scales = one_of([0.03], [0.03, 0.01, 0.02, 0.04][:heads])
    return st.fixed_dictionaries({f"{side}_scales": scales for side in sides if cache in QUANTISED_RANGE})
