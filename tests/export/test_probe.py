from dataclasses import replace

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.folder import SOURCE_LOGITS
from kvplug.ort.model import OrtModel, OrtPool
from kvplug_export.probe import Probe


class Limited:
    """Takes no more than its limits, as an engine does."""

    def __init__(self, folder, **limits):
        self.model = OrtModel(folder)
        self.manifest, self.limits = self.model.manifest, self.model.limits._replace(**limits)

    def pool(self, num_blocks):
        limits = self.limits
        assert num_blocks <= limits.max_blocks

        class Pool(OrtPool):
            def run(self, step):
                assert len(step.seq_lens) <= limits.max_batch
                assert len(step.input_ids) <= limits.max_tokens
                assert len(step.logit_rows) <= limits.max_rows
                assert step.block_table.shape[1] <= limits.blocks_for(limits.max_context)
                assert step.seq_lens.max() <= limits.max_context
                return super().run(step)

        return Pool(self.model, num_blocks, limits.block_size)


@pytest.mark.parametrize(
    "limits, last_row",
    [
        ({"max_batch": 1}, 23),
        ({"max_tokens": 5, "block_size": 3}, 23),
        ({"max_rows": 2}, 23),
        ({"max_blocks": 13}, 23),  # one sequence at a time
        ({"max_context": 128}, 47),  # the first is left out
        ({"max_blocks": 1}, 28),  # and the second is cut at 16 tokens
    ],
)
def test_all_that_fits_the_limits_is_checked(llama, limits, last_row):
    probe, model = Probe.read(llama / SOURCE_LOGITS), Limited(llama, **limits)
    assert probe.largest_error(model) <= probe.tolerance
    wrong = probe.logits.copy()
    wrong[last_row] += 1
    assert replace(probe, logits=wrong).largest_error(model) == pytest.approx(1, abs=probe.tolerance)


def test_an_unstable_row_is_stored_and_excuses_no_other_and_no_nan(llama, tmp_path):
    probe, model = Probe.read(llama / SOURCE_LOGITS), Limited(llama, max_context=128)
    replace(probe, plain_error=0.25, unstable_rows=[30]).write(tmp_path / SOURCE_LOGITS)
    stored = Probe.read(tmp_path / SOURCE_LOGITS)
    assert stored.tolerance == pytest.approx(probe.tolerance + 0.5)
    stored.logits[30] += 9
    stored.logits[31] += 1
    assert stored.largest_error(model) == pytest.approx(1, abs=probe.tolerance)
    stored.logits[30] = np.nan
    assert np.isnan(stored.largest_error(model))


def test_a_model_too_small_for_any_sequence_is_an_error(llama):
    probe = Probe.read(llama / SOURCE_LOGITS)
    with pytest.raises(KvplugError, match="holds 8 tokens"):
        replace(probe, sequences=probe.sequences[:2]).largest_error(Limited(llama, max_context=8))


def test_other_experts_excuse_a_tenth_of_the_rows_and_no_nan(llama, tmp_path):
    replace(Probe.read(llama / SOURCE_LOGITS), may_reroute=True).write(tmp_path / SOURCE_LOGITS)
    probe, model = Probe.read(tmp_path / SOURCE_LOGITS), OrtModel(llama)
    probe.logits[:6] += 9  # of 55
    assert probe.largest_error(model) <= probe.tolerance
    probe.logits[6] += 1
    assert probe.largest_error(model) == pytest.approx(1, abs=probe.tolerance)
    probe.logits[:7] = np.nan
    assert np.isnan(probe.largest_error(model))
