"""Overflow, damaged files and a lack of memory: each error has the cause and the remedy."""

import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import kvplug
from kvplug import KvplugError
from kvplug.backends.base import allocate_caches
from kvplug.cuda.memory import empty
from kvplug.model.folder import read_manifest
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.sampler import Sampler
from kvplug_export.io.onnx_files import load_model
from support.commands import run_json

STORED = Path(__file__).parent.parent / "stored"


def assert_both_say(folder, pattern, **options):
    """From Python and from the command."""
    with pytest.raises(KvplugError, match=pattern) as caught:
        kvplug.LLM(folder, **options).generate([[5, 6, 7]])
    (prompts := folder.with_name("prompts.jsonl")).write_text(json.dumps([5, 6, 7]))
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert run_json("generate", folder, "--file", prompts, *flags, status=1)["error"] == str(caught.value)


def fill_matrices(folder, value):
    with (folder / "model.onnx.data").open("r+b") as file:
        for weight in load_model(folder / "model.onnx").graph.initializers.values():
            if isinstance(tensor := weight.const_value, ir.ExternalTensor) and len(tensor.shape) == 2:
                file.seek(tensor.offset)
                file.write(np.full(tensor.size, value, tensor.dtype.numpy()).tobytes())


def test_an_overflow_of_float16_is_named(llama_source, tmp_path):
    run_json("export", llama_source, "-o", tmp_path / "model", "--dtype", "float16")
    fill_matrices(tmp_path / "model", 60_000)
    assert_both_say(tmp_path / "model", r"overflow of float16.*--dtype bfloat16")


def test_an_overflow_of_a_float16_cache_is_named(llama_source, tmp_path):
    (text := tmp_path / "text.txt").write_text("The sky is blue, and the sky is wide.\n" * 12)
    run_json("export", llama_source, "-o", tmp_path / "model", "--kv-cache", "float16", "--text", text)
    fill_matrices(tmp_path / "model", 60_000)
    assert_both_say(tmp_path / "model", r"overflow of its float16 cache.*--dtype bfloat16")


def test_nan_in_float32_is_not_blamed_on_an_overflow(llama_copy):
    fill_matrices(llama_copy, np.nan)
    assert_both_say(llama_copy, r"logit of nan. Its weights may be damaged.*kvplug compare")


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 1}, {"temperature": 1.0, "top_p": 0.1}]
)
@pytest.mark.parametrize("fault", [np.nan, -np.nan, np.inf])
def test_one_bad_logit_anywhere_is_never_sampled_around(options, fault):
    for place in range(259):
        logits = np.linspace(-5, 5, 259, dtype=np.float32)
        logits[place] = fault
        with pytest.raises(KvplugError, match="logit of"):
            Sampler(SamplingParams(**options), []).sample(logits)


@pytest.mark.parametrize("stored", ["format1", "format2"])
@pytest.mark.parametrize("name", ["model.onnx.data", "model.onnx"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99999])
def test_a_truncated_file_is_named(stored, name, kept, tmp_path):
    file = shutil.copytree(STORED / stored, tmp_path / "model") / name
    os.truncate(file, int(kept * file.stat().st_size))
    assert_both_say(file.parent, rf"{name}[:,] .*cut short.*download it again")


def test_missing_weights_are_named(tmp_path):
    folder = shutil.copytree(STORED / "format1", tmp_path / "model")
    (folder / "model.onnx.data").unlink()
    assert_both_say(folder, r"model.onnx.data, which holds the model's weights, is missing.*download it again")
    assert "download it again" in run_json("lower", folder, "-o", tmp_path / "out", status=1)["error"]


@contextmanager
def memory_for(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_no_memory_for_the_cache_is_named(llama_copy):
    tokens = 2**31 // read_manifest(llama_copy).spec.bytes_per_token
    pattern = rf"not enough memory for a cache of {tokens:,} tokens \(2,048 MiB\).*--cache-tokens"
    with memory_for(2**28):
        assert_both_say(llama_copy, pattern, cache_tokens=tokens, threads=1)


def test_no_memory_for_a_layers_cache_is_named():
    layer = kvplug.PackedQKVAttention(4, 2, 64, threads=1)
    with memory_for(2**28), pytest.raises(KvplugError, match=r"not enough memory.*2,048 MiB.*Lower batch or max_len"):
        layer.initialize_kv_cache(2, 2**20)


def test_no_gpu_memory_for_the_cache_is_named(cuda):
    with pytest.raises(KvplugError, match=r"not enough GPU memory for a cache.*--cache-tokens"):
        allocate_caches(read_manifest(STORED / "format1").spec, 2**32, 16, empty)
