"""What holds for any call: it equals the reference, and how the same work is laid out changes nothing but rounding."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

from kvplug.dtypes import FLOAT32
from kvplug.ops import OPS
from kvplug.testing.backends import OnCpu, reference
from kvplug.testing.inputs import attention_inputs, ints, merge_inputs, mla_decode_inputs, mla_prefill_inputs
from kvplug.testing.judge import STEPS, allowance_for, assert_close, assert_same, check
from support.drawn_calls import ATTENTION_OPS, DrawnCall, attention_calls, calls, merge_calls, write_calls
from support.examples import drawing_options, efforts, examples
from support.guarded import guarded

attention_ops = pytest.mark.parametrize("op", ATTENTION_OPS)


class Part(NamedTuple):
    """Some tokens of a call, over some keys of their sequence. Paged keys start with a block."""

    sequence: int
    tokens: range
    keys: range


def sequences_of(call):
    inputs = call.inputs
    lengths = inputs["seq_lens"] if "seq_lens" in inputs else np.diff(inputs["cu_seqlens_k"])
    bounds = pairwise(inputs["cu_seqlens_q"].tolist())
    return [Part(b, range(*tokens), range(lengths[b])) for b, tokens in enumerate(bounds)]


def tokens_of(parts):
    return [token for part in parts for token in part.tokens]


def rows_of(outputs, parts):
    return [output[tokens_of(parts)] for output in outputs]


def cache_names(call):
    return [name for name in call.inputs if name.endswith("_cache")]


def regrouped(call, parts):
    """A call over the same caches, in which each part is a sequence."""
    inputs, owners = call.inputs, [part.sequence for part in parts]
    new = {name: inputs[name][tokens_of(parts)] for name in ("query", "q", "tree_mask") if name in inputs}
    new["cu_seqlens_q"] = ints(np.cumsum([0, *(len(part.tokens) for part in parts)]))
    table, lengths = inputs["block_table"][owners], ints([len(part.keys) for part in parts])
    starts = ints([part.keys.start for part in parts])
    if call.op != "MLAPrefill":
        skipped = starts // inputs[cache_names(call)[0]].shape[1]
        table = np.stack([np.roll(row, -count) for row, count in zip(table, skipped, strict=True)])
        return call.given(**new, block_table=table, seq_lens=lengths)
    keys = [inputs["cu_seqlens_k"][part.sequence] + key for part in parts for key in part.keys]
    new |= {"k_nope": inputs["k_nope"][keys], "v": inputs["v"][keys], "cu_seqlens_k": ints(np.cumsum([0, *lengths]))}
    offsets = inputs["cache_offsets"][owners] if "cache_offsets" in inputs else 0
    return call.given(**new, block_table=table, cache_offsets=offsets + starts)


def assert_gives(backend, call, parts, outputs, allowance=0):
    """The parts' rows of the reference's result, as closely as the back end must give those of the call itself."""
    expected = call.on(reference)
    usual = np.broadcast_to(allowance_for(backend, call.op, call.inputs, call.attributes), expected[0].shape)
    assert_close(outputs, rows_of(expected, parts), usual[tokens_of(parts)] + allowance)


def merged(backend, first, second):
    return backend("MergeAttention", dict(zip(merge_inputs(), [*first, *second], strict=True)))


@efforts
@pytest.mark.parametrize("op", OPS)
def test_any_call_equals_the_reference(backend, op, effort):
    @examples(backend, effort * (60 if op == "XQAAttention" else 20))
    def _(draw):
        call = draw(calls(op, **drawing_options(backend)))
        check(guarded(backend, at_start=draw(st.booleans())), op, call.inputs, **call.attributes)


@efforts
@attention_ops
def test_where_the_blocks_lie_changes_no_bit(backend, op, effort):
    @examples(backend, effort * 6)
    def _(draw):
        call = draw(attention_calls(op, **drawing_options(backend)))
        names, table = cache_names(call), call.inputs["block_table"].copy()
        order = np.random.default_rng(draw(st.integers(0, 9))).permutation(len(call.inputs[names[0]]))
        used = (table >= 0) & (table < len(order))
        table[used] = np.argsort(order)[table[used]]
        moved = call.given(block_table=table, **{name: call.inputs[name][order] for name in names})
        assert_same(moved.on(backend), call.on(backend))


@efforts
@attention_ops
def test_a_prefill_may_be_split_anywhere(backend, op, effort):
    @examples(backend, effort * 6)
    def _(draw):
        call, chunks = draw(attention_calls(op, trees=False, **drawing_options(backend))), []
        for b, tokens, keys in sequences_of(call):
            cut = draw(st.integers(0, len(tokens)))
            unwritten = len(tokens[cut:]) * call.attributes["causal"]
            chunks += [Part(b, tokens[:cut], range(max(len(keys) - unwritten, 0))), Part(b, tokens[cut:], keys)]
        assert_gives(backend, call, chunks, regrouped(call, chunks).on(backend))


@efforts
@attention_ops
def test_a_sequence_may_be_in_any_batch(backend, op, effort):
    @examples(backend, effort * 6)
    def _(draw):
        call = draw(attention_calls(op, **drawing_options(backend)))
        members = draw(st.lists(st.sampled_from(sequences_of(call)), min_size=1, max_size=4))
        outputs = regrouped(call, members).on(backend)
        assert_gives(backend, call, members, outputs)
        if isinstance(backend, OnCpu):
            assert_same(outputs, rows_of(call.on(backend), members))


@pytest.mark.parametrize(
    "op, inputs, attributes",
    [
        ("XQAAttention", lambda: attention_inputs([3000, 1500, 90], [1, 40, 90]), {}),
        ("MLAPrefill", lambda: mla_prefill_inputs([30, 2500], [1, 40]), {}),
        ("MLADecode", lambda: mla_decode_inputs([30, 2500], [7, 1], heads=16), {"latent_size": 32, "scale": 0.2}),
        ("MLADecode", lambda: mla_decode_inputs([30, 2500], [7, 1], heads=128), {"latent_size": 32, "scale": 0.2}),
    ],
)
def test_on_the_cpu_threads_and_neighbours_change_no_bit_of_a_long_sequence(op, inputs, attributes):
    call = DrawnCall(op, inputs(), attributes)
    together = call.on(OnCpu(threads=4))
    for part in sequences_of(call):
        assert_same(regrouped(call, [part]).on(OnCpu(threads=1)), rows_of(together, [part]))


@efforts
@attention_ops
def test_any_prefix_and_the_rest_merge_into_the_whole(backend, op, effort):
    @examples(backend, effort * 6)
    def _(draw):
        call = draw(attention_calls(op, windows=False, **drawing_options(backend)))
        unit = 1 if op == "MLAPrefill" else call.inputs[cache_names(call)[0]].shape[1]
        prefixes, rests = [], []
        for b, tokens, keys in sequences_of(call):
            seen_by_all = max(len(keys) - len(tokens) * call.attributes["causal"], 0)
            cut = seen_by_all * draw(st.sampled_from([2, 4, 1, 0])) // 4 // unit * unit
            prefixes.append(Part(b, tokens, keys[:cut]))
            rests.append(Part(b, tokens, keys[cut:]))
        prefix = regrouped(call, prefixes).having(causal=0, sinks=None)
        prefix.inputs.pop("tree_mask", None)
        sides = prefix.on(backend), regrouped(call, rests).on(backend)
        assert_gives(backend, call, rests, merged(backend, *sides), rounding_of(sides[0][0], sides[1][0]))


def rounding_of(*outputs):
    """The most that storing partial results in their type can change their weighted mean."""
    return STEPS[outputs[0].dtype.name] / 2 * np.abs(np.nan_to_num(np.stack(outputs).astype(FLOAT32))).max(axis=0)


@efforts
def test_the_order_of_merging_does_not_matter(backend, effort):
    @examples(backend, effort * 9)
    def _(draw):
        inputs = [*draw(merge_calls()).inputs.values()]
        a, b, c = inputs[:2], inputs[2:], [np.roll(array, 1, axis=0) for array in inputs[:2]]
        ab, cb = merged(backend, a, b), merged(backend, c, b)
        assert_close(merged(backend, ab, c), merged(backend, cb, a), 2 * rounding_of(ab[0], cb[0]))


@efforts
def test_tokens_may_be_written_in_any_order_and_any_steps(backend, effort):
    @examples(backend, effort * 9)
    def _(draw):
        call = draw(write_calls())
        order = np.random.default_rng(0).permutation(len(call.inputs["key"]))
        caches = {name: call.inputs[name] for name in cache_names(call)}
        for tokens in np.split(order, [draw(st.integers(0, len(order)))]):
            step = {name: array[tokens] for name, array in call.inputs.items() if name not in caches}
            caches = dict(zip(caches, call.given(**step, **caches).on(backend), strict=True))
        assert_same([*caches.values()], call.on(reference))
