"""An exported model on the CUDA provider: the real one where there is a GPU, and otherwise its stand-in."""

import runpy
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import emulator
from kvplug import KvplugError
from kvplug.backends.cuda import CudaModel, CudaRunner
from kvplug.backends.device_memory import free_bytes
from kvplug.model.spec import CacheSize
from kvplug.model.step import Segment, pack_step
from kvplug.ort import planner_callback
from kvplug.runtime.engine import Engine
from kvplug.testing.inputs import ints
from kvplug_export import export
from support.cuda_provider import emulated_cuda_provider
from support.models import greedy, load_source
from support.toy_model import Greedy, run_to_the_end

PROMPTS = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (1, 30, 5)]
NEW_TOKENS = 20
STEP = pack_step([Segment([5, 6, 7], 0, [2], logits=2), Segment([8], 0, [1])], block_size=4)


@pytest.fixture(scope="module")
def expected(llama_source):
    source = load_source(llama_source)
    return [greedy(source, prompt, NEW_TOKENS)[0] for prompt in PROMPTS]


def generate(model, prompts):
    requests = run_to_the_end(Engine(model), *(Greedy(prompt, NEW_TOKENS) for prompt in prompts))
    return [request.answer for request in requests]


def zeroed_pool(folder):
    runner = CudaRunner(CudaModel(folder), CacheSize(3, 1, 3), 4)
    for cache in runner.caches.values():
        cache.upload(np.zeros(cache.shape))
    return runner


def test_greedy_tokens_equal_the_sources_with_every_node_in_the_emulator(emulated, monkeypatch, llama, expected):
    with emulated_cuda_provider(monkeypatch):
        model = CudaModel(llama)
        with emulator.profile() as launches:
            assert generate(model, PROMPTS) == expected
    of_a_step = {"schedule": 1, "prepare_layer": 2, "plain_attention": 2, "sample": 1}  # for two layers
    assert Counter(launch.kernel for launch in launches) == {name: NEW_TOKENS * n for name, n in of_a_step.items()}


def test_threads_share_the_weights_and_the_plans(provider, llama, expected, monkeypatch):
    model = CudaModel(llama)
    with ThreadPoolExecutor(2) as runner:
        assert list(runner.map(lambda prompt: generate(model, [prompt])[0], PROMPTS)) == expected
    monkeypatch.setattr(planner_callback, "_answer", None)
    assert generate(model, PROMPTS[:1]) == expected[:1]


def test_a_step_writes_its_slots_of_every_cache_in_place(provider, llama):
    runner = zeroed_pool(llama)
    assert runner.run(STEP).shape == (3, 259)
    assert len(runner.caches) == 4
    for cache in runner.caches.values():
        assert np.flatnonzero(cache.download().any(axis=(2, 3))).tolist() == [4, 8, 9, 10]


def test_a_step_whose_arrays_change_in_place_is_read_again(provider, llama):
    runner, fresh = zeroed_pool(llama), zeroed_pool(llama)
    reused = pack_step([Segment([5], 0, [2])], block_size=4)
    for position in range(3):
        step = pack_step([Segment([5 + position], position, [2])], block_size=4)
        for name, array in reused.inputs().items():
            array[...] = step.inputs()[name]
        np.testing.assert_array_equal(runner.run(reused), fresh.run(step))


def test_a_float16_model_gives_float32_logits_close_to_its_sources(provider, llama, llama_source, tmp_path):
    export(llama_source, tmp_path / "half", dtype="float16")
    runner, wanted = zeroed_pool(tmp_path / "half"), zeroed_pool(llama).run(STEP)
    assert {cache.dtype.name for cache in runner.caches.values()} == {"float16"}
    np.testing.assert_allclose(runner.run(STEP), wanted, atol=0.01 * np.abs(wanted).max(), strict=True)


def test_a_bad_step_changes_no_cache(provider, llama):
    runner = zeroed_pool(llama)
    with pytest.raises(KvplugError, match=r"block_table.*3 blocks"):
        runner.run(STEP._replace(block_table=ints([[3], [1]])))
    assert not any(cache.download().any() for cache in runner.caches.values())


def test_a_model_that_copies_its_cache_is_an_error(provider, llama_copy):
    model = onnx.load(llama_copy / "model.onnx", load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "ReshapeAndCache").input[1] = "detour"
    model.graph.node.insert(0, onnx.helper.make_node("Relu", ["key_cache.0"], ["detour"]))
    (llama_copy / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(KvplugError, match="copies a whole cache"):
        zeroed_pool(llama_copy).run(STEP)


def test_the_largest_pool_leaves_room_on_the_device(provider, llama):
    model = CudaModel(llama)
    limits = model.limits
    assert 0.8 < limits.max_blocks * limits.block_size * model.manifest.spec.bytes_per_token / free_bytes() < 0.95


def test_the_sample(provider, llama, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(llama), *map(str, PROMPTS[2])])
    runpy.run_path(Path(__file__).parents[2] / "samples/cuda_session.py")
    assert capsys.readouterr().out.split()[-NEW_TOKENS:] == list(map(str, expected[2]))
