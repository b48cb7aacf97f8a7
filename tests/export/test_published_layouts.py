"""Checkpoints as they are published: in bfloat16, in a wrapper, with spare tensors and large heads and tables."""

import numpy as np
import pytest

import kvplug
from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import WEIGHTS
from kvplug.model.step import Segment, pack_step
from kvplug_export import export
from kvplug_export.hf.sizes import estimate_needs
from kvplug_export.hf.source import Source
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.sequences import check_passages, random_corpus
from support.models import VOCAB_SIZE, all_logits, greedy
from support.published import IMAGE_TOKEN, LAYOUTS, save_hollow, save_small

pytestmark = pytest.mark.slow

GIB = 2**30
PROMPT = [*range(3, 23), VOCAB_SIZE - 1]


def needs_of(source, weights=None):
    passages = check_passages(random_corpus(source.config.vocab_size), source.max_context, source.window)
    return estimate_needs(source, passages, "float32", Quantisation(None, weights, None))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_small_checkpoint_gives_the_logits_of_transformers(tmp_path, name):
    assert IMAGE_TOKEN in PROMPT
    model = save_small(tmp_path / "source", name)
    folder = tmp_path / "out"
    assert export(tmp_path / "source", folder) <= 1e-4
    found = CpuModel(folder).runner(2).run(pack_step([Segment(PROMPT, 0, [0, 1], len(PROMPT), slot=0)], 16))
    np.testing.assert_allclose(found, all_logits(model, PROMPT), rtol=0, atol=1e-4)
    (answer,) = kvplug.LLM(folder).generate([PROMPT], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(model, PROMPT, 8)[0]
    # Neither the towers nor the spare tensors are written, or counted.
    assert needs_of(Source(tmp_path / "source")).disk == pytest.approx((folder / WEIGHTS).stat().st_size, rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"Qwen3.5-MoE"}))
def test_a_checkpoint_at_its_full_size_is_accepted_and_counted(tmp_path, name):
    shapes = save_hollow(tmp_path, name)
    own = [shape.numel() for key, shape in shapes.items() if ".language_model." in key or not LAYOUTS[name].wrapper]
    source = Source(tmp_path)
    assert needs_of(source).disk == pytest.approx(2 * sum(own), rel=0.001)
    assert needs_of(source).memory < 3 * GIB
    # The largest tensor may be the embeddings of every layer, which are not calibrated like a matrix.
    assert 2 * max(own) < needs_of(source, "int4").memory < 12 * GIB


def test_recurrent_states_are_counted(tmp_path):
    def memory(size):
        save_hollow(tmp_path, "Qwen3.5", num_hidden_layers=4, linear_value_head_dim=size)
        return needs_of(Source(tmp_path)).memory

    passages_layers_heads = 3 * 3 * 16
    assert memory(256) - memory(128) >= passages_layers_heads * 128 * 128 * 4
