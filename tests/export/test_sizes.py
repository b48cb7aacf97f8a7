"""The limits of models in docs/limits.md. Each is refused before any weight is read."""

import shutil
from types import SimpleNamespace

import pytest
import transformers

from kvplug import KvplugError
from kvplug_export import export, rewrite
from kvplug_export.hf import sizes
from kvplug_export.hf.source import Source
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.sequences import check_passages, random_corpus
from support import decoders
from support.models import GROUPED, SMALL, contents

GOES_ON = "weights .* cannot be loaded"


def assert_export_says(words, config, tmp_path):
    config.save_pretrained(tmp_path / "source")
    with pytest.raises(KvplugError, match=words):
        export(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize("size, words", [(1024, GOES_ON), (1026, "heads have 1026 values, but .* at most 1024")])
def test_head_size(tmp_path, size, words):
    assert_export_says(words, transformers.LlamaConfig(**SMALL, **GROUPED, head_dim=size), tmp_path)


@pytest.mark.parametrize(
    "memory, free, download, words",
    [
        (2**29, 2**40, 0, r"needs about \d+ MiB of memory and 1 MiB of disk, but this process may use 512 MiB"),
        (2**40, 10**5, 0, "the output's disk has 0 MiB free. Free some space, or write somewhere else"),
        (2**40, 2**30, 2**31, "after a download of 2.0 GiB, but the .* has 1.0 GiB free"),
    ],
)
def test_a_lack_of_memory_or_disk(llama_source, llama_copy, monkeypatch, memory, free, download, words):
    monkeypatch.setattr(sizes, "memory_and_swap_bytes", lambda: memory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(Source, "download_bytes", download)
    monkeypatch.setattr(Source, "load_weights", lambda _: pytest.fail("The weights were read."))
    before = contents(llama_copy.parent)
    with pytest.raises(KvplugError, match=words):
        export(llama_source, llama_copy)
    assert contents(llama_copy.parent) == before


def test_the_disk_that_is_asked_for_is_that_of_the_weights(llama_source, llama):
    passages = check_passages(random_corpus(259), 200)
    needs = sizes.estimate_needs(Source(llama_source), passages, "float32", Quantisation(None, None, None))
    assert needs.disk == pytest.approx((llama / "model.onnx.data").stat().st_size, rel=0.01)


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
