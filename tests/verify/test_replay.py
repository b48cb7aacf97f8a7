"""The reference logits, and the steps that are compared with them."""

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel, CpuRunner
from kvplug.model.folder import REFERENCE_LOGITS
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import Row, replay
from kvplug_export.verify.sequences import SAMPLE, Passage, check_passages, random_corpus, sample_corpus
from support.decoders import write_tokenizer


class Limited:
    """Takes no more than its limits, as an engine does."""

    def __init__(self, folder, **limits):
        self.model = CpuModel(folder)
        self.manifest, self.limits = self.model.manifest, self.model.limits._replace(**limits)

    def runner(self, num_blocks, num_slots=1):
        limits = self.limits
        assert num_blocks <= limits.max_blocks
        assert num_slots <= limits.max_slots

        class ModelRunner(CpuRunner):
            def run(self, step):
                assert len(step.seq_lens) <= limits.max_batch
                assert len(step.input_ids) <= limits.max_tokens
                assert len(step.logit_rows) <= limits.max_rows
                assert step.block_table.shape[1] <= limits.blocks_for(limits.max_context)
                assert step.seq_lens.max() <= limits.max_context
                return super().run(step)

        return ModelRunner(self.model, num_blocks, limits.block_size, num_slots)


@pytest.mark.parametrize(
    "limits, lengths",
    [
        ({"max_batch": 1}, (200, 160, 20)),
        ({"max_tokens": 5, "block_size": 3}, (200, 160, 20)),
        ({"max_rows": 2}, (200, 160, 20)),
        ({"max_blocks": 13}, (200, 160, 20)),  # one sequence at a time
        ({"max_context": 128}, (128, 128, 20)),
        ({"max_blocks": 1}, (16, 16, 16)),
    ],
)
def test_every_row_that_fits_the_limits_is_given_once(llama, limits, lengths):
    reference = Reference.read(llama / REFERENCE_LOGITS)
    rows = list(replay(Limited(llama, **limits), reference.passages))
    assert sorted(row[:2] for row in rows) == [(at, place) for at in range(3) for place in range(lengths[at])]
    assert reference.distances(rows).error.max() < 1e-4


def test_a_passage_with_no_row_left_is_left_out_and_none_at_all_is_an_error(llama):
    late, early = (Passage(np.arange(40), first) for first in (30, 2))
    assert {row.passage for row in replay(Limited(llama, max_context=8), [late, early])} == {1}
    with pytest.raises(KvplugError, match="holds 8 tokens"):
        list(replay(Limited(llama, max_context=8), [late]))


def test_passages_are_text_where_a_tokenizer_can_spell_it_and_otherwise_random(llama, tmp_path):
    first, *_ = check_passages(sample_corpus(llama, 259), max_context=2**15, window=20_000)
    assert len(first.tokens) == 20_100
    assert Tokenizer(llama, {}).decode(first.tokens.tolist()).startswith(SAMPLE.read_text(encoding="utf-8"))
    np.testing.assert_array_equal(sample_corpus(tmp_path, 50).body, random_corpus(50).body)
    write_tokenizer(tmp_path)  # which knows none of its words
    np.testing.assert_array_equal(sample_corpus(tmp_path, 50).body, random_corpus(50).body)


@pytest.fixture(scope="module")
def wide():
    """Rows of a vocabulary that is too large to keep whole."""
    logits = 4 * np.random.default_rng(0).standard_normal((40, 5000), np.float32)
    return Reference.of([Passage(np.zeros(40, int), 0)], rows_of(logits)), logits


def rows_of(logits):
    return [Row(0, position, row) for position, row in enumerate(logits)]


def test_every_token_is_kept_in_some_row(wide):
    reference, _ = wide
    assert reference.columns.shape[1] < 400
    assert set(reference.columns.flat) == set(range(5000))


def test_the_divergence_of_the_sample_is_near_the_true_one(wide):
    reference, logits = wide
    other = logits + np.random.default_rng(1).normal(0, 0.3, logits.shape).astype(np.float32)
    log_p, log_q = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in (logits, other))
    true = (np.exp(log_p) * (log_p - log_q)).sum(axis=1)
    assert reference.distances(rows_of(other)).kl.mean() == pytest.approx(true.mean(), rel=0.05)


def test_only_a_small_shift_of_a_whole_row_is_not_an_error(wide):
    reference, logits = wide
    assert reference.distances(rows_of(logits + 1e-3)).error.max() < 1e-5
    assert reference.distances(rows_of(logits + 1)).error.min() > 0.99


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_shows_even_if_it_is_not_kept(wide, value):
    reference, logits = wide
    damaged = logits.copy()
    damaged[3, np.setdiff1d(range(5000), reference.columns[3])[0]] = value
    assert np.isnan(reference.distances(rows_of(damaged)).error).tolist() == [row == 3 for row in range(40)]
