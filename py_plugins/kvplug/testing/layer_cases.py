"""Cases for the fused layers, which only the GPU back ends run. Each runs its schedule first, as a model does."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, Array, DType, real_values, stored_values
from kvplug.ops.checks import check_arrays
from kvplug.ops.fused import FUSED_OPS
from kvplug.ops.fused.attention_layer import ATTENTION_ATTRIBUTES, normed_and_rotated
from kvplug.ops.fused.attention_schedule import Work, schedule_attributes
from kvplug.testing.backends import Backend, reference
from kvplug.testing.inputs import Inputs, attention_inputs, ints, mla_decode_inputs
from kvplug.testing.judge import Mismatch, allowance_for, assert_close, assert_same

STEP = ("slot_mapping", "logit_rows", "seq_lens", "cu_seqlens_q")
PAGED = ("block_table", "seq_lens", "cu_seqlens_q", "tree_mask")


def fused_reference(op: str, inputs: Inputs, **attributes: Any) -> list[Array]:
    call = check_arrays(FUSED_OPS[op], inputs.values(), attributes)
    outputs = FUSED_OPS[op].reference(call, *inputs.values())
    return [output.astype(spec.dtype) for output, spec in zip(outputs, call.outputs, strict=True)]


def layer_inputs(
    lengths: Sequence[int],
    counts: Sequence[int] | None = None,
    *,
    heads: tuple[int, int] = (6, 2),
    sizes: tuple[int, int] = (64, 64),
    dtype: DType = FLOAT16,
    norms: str = "",
    offset: int = 0,
    drafts: bool = False,
    attributes: dict[str, Any] | None = None,
    **options: Any,
) -> tuple[Inputs, dict[str, Any]]:
    """Return AttentionLayer's inputs but for its schedule, and its attributes. `norms` has "q", "k" or both.

    The options are those of `attention_inputs`. Q, K and V are one projection, from `offset` on.
    """
    rng = np.random.default_rng(1)
    given = dict(attributes or {})
    inputs = attention_inputs(
        lengths, counts, heads=heads, sizes=sizes, dtype=dtype, window=given.get("window", 0), **options
    )
    inputs |= _step_inputs(inputs, ("key_cache", "value_cache"), drafts)
    tokens = len(inputs["query"])
    shapes = {"q": (heads[0], sizes[0]), "k": (heads[1], sizes[0]), "v": (heads[1], sizes[1])}
    width = offset + sum(count * size for count, size in shapes.values())
    projection = rng.standard_normal((tokens, width)).astype(dtype)
    projection[:, :offset] = projection[inputs["cu_seqlens_q"][-1] :] = np.nan
    for side, (count, size) in shapes.items():
        given |= {f"{side}_strides": [width, size, 1], f"{side}_offset": offset}
        offset += count * size
    inputs |= dict.fromkeys(("query", "key", "value"), projection)

    # Every column has angles of its own, so that a factor taken from the partner's column shows.
    angles = rng.uniform(0, 7, (tokens, given["rotary_size"]) if given.get("rotary_size") else (1, 1))
    inputs |= {"cos": np.cos(angles).astype(FLOAT32), "sin": np.sin(angles).astype(FLOAT32)}
    for side, epsilon in (("q", 0.01), ("k", 0.2)):
        inputs[f"{side}_norm"] = rng.uniform(0.5, 1.5, sizes[0] if side in norms else 1).astype(FLOAT32)
        if side in norms:
            given[f"{side}_epsilon"] = epsilon
    if inputs["key_cache"].dtype.itemsize == 1:
        given |= {"k_scales": [0.03 + 0.005 * head for head in range(heads[1])], "v_scales": [0.04]}
    return inputs, given | {"num_heads": heads[0]}


def run_layer(backend: Backend, inputs: Inputs, attributes: dict[str, Any], op: str = "AttentionLayer") -> list[Array]:
    keys, values = inputs["key_cache"], inputs["value_cache"]
    configuration = schedule_attributes(
        Work.KEY_VALUE,
        inputs["query"].dtype,
        keys.dtype,
        num_heads=attributes["num_heads"],
        kv_heads=keys.shape[2],
        key_size=keys.shape[3],
        value_size=values.shape[3],
        window=attributes.get("window", 0),
    )
    (schedule,) = backend("AttentionSchedule", _chosen(inputs, STEP), **configuration)
    return _run(backend, op, inputs | {"schedule": schedule}, attributes)


def attention_layer(backend: Backend, **shape: Any) -> None:
    inputs, attributes = layer_inputs(**shape)
    _, *expected_caches = run_layer(fused_reference, inputs, attributes)
    output, *caches = run_layer(backend, inputs, attributes)
    for found, expected in zip(caches, expected_caches, strict=True):
        _assert_within_a_rounding(found, expected)

    # Attention is judged over the caches that were written, since one rounding of an 8-bit key is a large error.
    _check_attention(backend, output, inputs, caches, attributes)


def shared_cache_layer(backend: Backend, **shape: Any) -> None:
    inputs, attributes = layer_inputs(**shape)
    _, *caches = run_layer(fused_reference, inputs, attributes)
    inputs |= {"key_cache": caches[0], "value_cache": caches[1]}
    own = _chosen(attributes, [attribute.name for attribute in FUSED_OPS["SharedCacheLayer"].attributes])
    (output,) = run_layer(backend, inputs, own, "SharedCacheLayer")
    _check_attention(backend, output, inputs, caches, attributes)


def _check_attention(
    backend: Backend, output: Array, inputs: Inputs, caches: Sequence[Array], attributes: dict[str, Any]
) -> None:
    heads, size = attributes["num_heads"], caches[0].shape[3]
    query = inputs["query"][:, attributes["q_offset"] : attributes["k_offset"]].reshape(-1, heads, size)
    query = normed_and_rotated("q", query, inputs["q_norm"], inputs["cos"], inputs["sin"], attributes)
    stored = {"query": query, "key_cache": caches[0], "value_cache": caches[1]} | _chosen(inputs, PAGED)
    given = _chosen(attributes, ATTENTION_ATTRIBUTES)
    allowance = allowance_for(backend, "XQAAttention", stored, given)
    assert_close([output], reference("XQAAttention", stored, **given), allowance)


def latent_layer(
    backend: Backend,
    lengths: Sequence[int],
    counts: Sequence[int] | None = None,
    *,
    hybrid: bool = True,
    heads: int = 4,
    sizes: tuple[int, int, int, int] = (32, 16, 48, 64),
    dtype: DType = FLOAT16,
    window: int = 0,
    drafts: bool = False,
    **options: Any,
) -> None:
    """Check an MLA layer against MLADecode over all its keys. `sizes` are those of `mla_prefill_inputs`.

    Each head's up-projections pick columns of the latent, and the cache holds the step's rows exactly. So the absorbed
    and the up-projected forms have the same exact result.
    """
    rng = np.random.default_rng(1)
    nope_size, rotary_size, value_size, latent_size = sizes
    row_size = latent_size + rotary_size
    inputs = mla_decode_inputs(lengths, counts, heads=heads, size=row_size, dtype=dtype, window=window, **options)
    inputs |= _step_inputs(inputs, ["latent_cache"], drafts)
    q, cache = inputs["q"], inputs["latent_cache"]
    scale = 2.0**-5 if cache.dtype == INT8 else 1.0
    row = real_values(stored_values(rng.standard_normal((len(q), 1, row_size)), cache.dtype, scale), scale)
    inputs["row"] = row.astype(dtype)
    key_columns, value_columns = (
        np.array([rng.permutation(latent_size)[:size] for _ in range(heads)]) for size in (nope_size, value_size)
    )
    head = np.arange(heads)[:, None]
    nope = q[:, head, key_columns]
    q[..., :latent_size] = 0
    q[:, head, key_columns] = nope

    given = {"latent_size": latent_size, "scale": 0.15, "cache_scale": scale} | ({"window": window} if window else {})
    writes = {"key": inputs["row"], "key_cache": cache, "slot_mapping": inputs["slot_mapping"]}
    (written,) = reference("ReshapeAndCache", writes, has_value=0, k_scales=[scale])
    stored = {"q": q, "latent_cache": written} | _chosen(inputs, PAGED)
    (expected,) = reference("MLADecode", stored, **given)
    allowance = np.broadcast_to(allowance_for(backend, "MLADecode", stored, given), expected.shape)

    def schedule(work: Work, **configuration: int) -> Array:
        attributes = schedule_attributes(work, dtype, cache.dtype, num_heads=heads, window=window, **configuration)
        return backend("AttentionSchedule", _chosen(inputs, (*STEP, "prefix_lens")), **attributes)[0]

    absorbed = {"kv_heads": 1, "key_size": row_size, "value_size": latent_size}
    if not hybrid:
        output, found = _run(backend, "LatentLayer", inputs | {"schedule": schedule(Work.LATENT, **absorbed)}, given)
        assert_same([found], [written])
        assert_close([output], [expected], allowance)
        return

    inputs["prefix_lens"] = inputs["seq_lens"] - np.diff(inputs["cu_seqlens_q"])
    own = {"key_size": nope_size, "value_size": value_size, "rotary_size": rotary_size, "rotary_pitch": row_size}
    inputs |= {
        "schedule": schedule(Work.PREFIX, **absorbed),
        "own_schedule": schedule(Work.OWN_TOKENS, kv_heads=heads, **own),
        "own_q": np.ascontiguousarray(np.concatenate([nope, q[..., latent_size:]], axis=2)),
        "k_nope": np.ascontiguousarray(inputs["row"][:, 0, key_columns]),
        "v": np.ascontiguousarray(inputs["row"][:, 0, value_columns]),
    }
    output, found, own_output = _run(backend, "HybridLatentLayer", inputs, given)
    assert_same([found], [written])
    total = output[:, head, value_columns].astype(FLOAT32) + own_output.astype(FLOAT32)
    # Beside its softmax weights, each part is rounded before it is weighted and after, by as much again each time.
    assert_close([total.astype(dtype)], [expected[:, head, value_columns]], 3 * allowance[:, head, value_columns])


def spoil_one_sequence(backend: Backend) -> None:
    """Check a length past the block table, which the shared schedule cannot see, and a slot past the cache."""
    for length in (10**4, 2**31 - 2**12, 2**31 - 1):
        inputs, attributes = layer_inputs([300, 80, 20], [1, 70, 1], padding=1, attributes={"rotary_size": 64})
        inputs["seq_lens"][1] = length
        inputs["slot_mapping"][-1] = 2**30
        output, *_ = run_layer(backend, inputs, attributes)
        if not (np.isnan(output[1:71]).all() and np.isfinite(output[[0, 71, 72]]).all()):
            raise Mismatch(f"with {length} in seq_lens, NaN is not in all of that sequence's rows and no others")


def _step_inputs(inputs: Inputs, caches: Sequence[str], drafts: bool) -> Inputs:
    """Return `slot_mapping` and `logit_rows`, and spoil the rows that the step is to write."""
    tokens = len(next(iter(inputs.values())))
    block_size = inputs[caches[0]].shape[1]
    slots = np.full(tokens, -1)
    for b, (first, end) in enumerate(pairwise(inputs["cu_seqlens_q"])):
        page, row = divmod(np.arange(first - end, 0) + inputs["seq_lens"][b], block_size)
        blocks = inputs["block_table"][b, page]
        slots[first:end] = blocks * block_size + row
        for name in caches:
            inputs[name][blocks, row] = 127 if inputs[name].dtype == INT8 else np.nan
    return {"slot_mapping": ints(slots), "logit_rows": np.arange(tokens if drafts else len(inputs["seq_lens"]))}


def _chosen(items: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: items[name] for name in names if name in items}


def _run(backend: Backend, op: str, inputs: Inputs, attributes: dict[str, Any]) -> list[Array]:
    return backend(op, _chosen(inputs, [tensor.name for tensor in FUSED_OPS[op].inputs]), **attributes)


def _assert_within_a_rounding(found: Array, expected: Array) -> None:
    """Allow the next value of the cache's type, where float32 and float64 fall on the two sides of a tie."""
    bits = np.dtype(f"i{found.itemsize}")
    differs = found.view(bits) != expected.view(bits)
    if found.itemsize > 1:
        assert_close([found[differs]], [expected[differs]])
    elif differs.mean() > 0.001 or (abs(found.view(bits).astype(int) - expected.view(bits)) > 1).any():
        raise Mismatch(f"{differs.sum()} values of a cache are wrong")


def _cases() -> Iterator[tuple[str, Callable[[Backend], None]]]:
    decode: dict[str, Any] = {"lengths": [300, 1, 45]}
    mixed: dict[str, Any] = {"lengths": [90, 300, 0, 7], "counts": [70, 1, 0, 3], "padding": 2}
    rope = {"rotary_size": 64}
    layers: dict[str, dict[str, Any]] = {
        "decode, float16": {**decode, "attributes": rope},
        "mixed step with norms, float16": {**mixed, "norms": "qk", "attributes": rope},
        "no rotation": decode,
        "norms alone": {**decode, "norms": "qk"},
        "a norm on the keys alone": {**decode, "norms": "k"},
        "partial rotation": {**decode, "norms": "qk", "attributes": {"rotary_size": 32}},
        "interleaved rotation": {**decode, "norms": "q", "attributes": {"rotary_size": 24, "interleaved": 1}},
        "a half that is no whole vector": {**decode, "attributes": {"rotary_size": 24}},
        "unaligned": {**decode, "offset": 3, "norms": "qk", "attributes": {"rotary_size": 64, "interleaved": 1}},
        "window, softcap and sinks": {**mixed, "attributes": rope | {"window": 33, "softcap": 2.0, "sinks": [1.0] * 6}},
        "trees": {"lengths": [700, 40], "counts": [16, 9], "tree_words": 1, "drafts": True, "attributes": rope},
        "odd sizes, float32": {
            **mixed,
            "sizes": (46, 13),
            "dtype": FLOAT32,
            "norms": "qk",
            "attributes": {"rotary_size": 10},
        },
        "float32 over float16": {**decode, "dtype": FLOAT32, "cache": FLOAT16, "norms": "qk", "attributes": rope},
        "float16 over int8": {**decode, "cache": INT8, "norms": "qk", "attributes": rope},
        "bfloat16 over float8_e4m3fn": {**decode, "dtype": BFLOAT16, "cache": FLOAT8, "attributes": rope},
        "heads of 512": {**decode, "heads": (8, 1), "sizes": (512, 512), "attributes": {"rotary_size": 128}},
        "many heads of 128, bfloat16": {
            **decode,
            **{"heads": (32, 8), "sizes": (128, 128), "dtype": BFLOAT16, "norms": "qk"},
            "attributes": {"rotary_size": 128},
        },
    }
    for name, shape in layers.items():
        yield f"AttentionLayer: {name}", partial(attention_layer, **shape)
    yield "AttentionLayer: bad indices", spoil_one_sequence
    for name in ("mixed step with norms, float16", "no rotation", "trees", "float16 over int8", "heads of 512"):
        yield f"SharedCacheLayer: {name}", partial(shared_cache_layer, **layers[name])

    hybrids: dict[str, dict[str, Any]] = {
        "decode": decode,
        "a prefill in a step with a token for each sequence": {"lengths": [0, 50, 0], "counts": [0, 3, 0]},
        "drafts": {"lengths": [200, 4], "counts": [3, 4], "padding": 1, "drafts": True},
        "mixed step": mixed,
        "mixed step, float32": {**mixed, "dtype": FLOAT32, "sizes": (5, 3, 7, 11)},
        "decode, float32": {**decode, "dtype": FLOAT32, "sizes": (5, 3, 7, 11)},
        "decode over int8": {**decode, "cache": INT8},
        "decode at DeepSeek's sizes": {**decode, "heads": 16, "sizes": (128, 64, 128, 512)},
    }
    for name, shape in hybrids.items():
        yield f"HybridLatentLayer: {name}", partial(latent_layer, **shape)
    yield "LatentLayer: trees in a window", partial(latent_layer, **mixed, hybrid=False, tree_words=1, window=40)


LAYER_CASES = dict(_cases())
