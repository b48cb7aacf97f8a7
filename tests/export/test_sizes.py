"""The limits of models in docs/limits.md. The folders to export have no weights, so a refusal comes before those."""

import pytest
import transformers

from kvplug import KvplugError
from kvplug_export import export, rewrite
from kvplug_export.hf import sizes
from support import decoders
from support.models import GROUPED, SMALL

GOES_ON = "weights .* cannot be loaded"


def assert_export_says(words, config, tmp_path):
    config.save_pretrained(tmp_path / "source")
    with pytest.raises(KvplugError, match=words):
        export(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize("size, words", [(1024, GOES_ON), (1026, "heads have 1026 values, but .* at most 1024")])
def test_head_size(tmp_path, size, words):
    assert_export_says(words, transformers.LlamaConfig(**SMALL, **GROUPED, head_dim=size), tmp_path)


def test_a_model_larger_than_any_memory(tmp_path):
    config = transformers.LlamaConfig(**SMALL | {"vocab_size": 2**40}, **GROUPED, dtype="bfloat16")
    assert_export_says(r"weights take 393216\.0 GiB in float32, .* GiB of memory and swap", config, tmp_path)


@pytest.mark.parametrize(
    "dtype, lacking, words", [("float16", 0, GOES_ON), ("float16", 1, "memory and swap"), ("float32", 1, GOES_ON)]
)
def test_only_weights_that_cannot_fit_are_refused(tmp_path, monkeypatch, dtype, lacking, words):
    config = transformers.LlamaConfig(**SMALL, **GROUPED, dtype=dtype, tie_word_embeddings=True)
    needed = 4 * transformers.LlamaForCausalLM(config).num_parameters()
    monkeypatch.setattr(sizes, "physical_bytes", lambda: needed - 1000)
    monkeypatch.setattr(sizes, "_swap_bytes", lambda: 1000 - lacking)
    assert_export_says(words, config, tmp_path)


def test_rewrite_refuses_large_heads_before_it_runs_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "SIZE", 1026)
    monkeypatch.setattr(decoders, "HEADS", 1)
    monkeypatch.setattr(decoders, "HIDDEN", 1026)
    file, stages = decoders.save(decoders.Decoder(kv_heads=1, layers=1).model(), tmp_path), []
    with pytest.raises(KvplugError, match=r"cannot be rewritten: the heads of .* have 1026 values, .* at most 1024"):
        rewrite(file, tmp_path / "out", max_context=decoders.CONTEXT, progress=stages.append)
    assert stages[-1] == "Rewriting its attention"


def test_rewrite_refuses_a_context_past_float32s_integers(tmp_path):
    file = decoders.save(decoders.Decoder(layers=1).model(), tmp_path)
    with pytest.raises(KvplugError, match=r"max_context is 16777217, but must be .* to 16777216"):
        rewrite(file, tmp_path / "out", max_context=2**24 + 1)
