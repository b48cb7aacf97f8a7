"""Sampling and CUDA graphs on both GPU back ends, against the CPU's logits."""

import gc
import shutil
import weakref
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

import kvplug
from kvplug import KvplugError, RequestError
from kvplug.backends import device_memory
from kvplug.backends.cpu import CpuModel
from kvplug.backends.cuda import CudaModel
from kvplug.backends.device_memory import free_bytes
from kvplug.backends.device_sampler import DeviceSampler
from kvplug.backends.registry import open_model
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.cuda.memory import empty, pinned
from kvplug.dtypes import INT8
from kvplug.model.sampling import RowSettings
from kvplug.model.spec import BLOCKS, CacheSize
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.results import joined
from kvplug_export import export
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.models import VOCAB_SIZE
from support.sampling import reference_sample

SAMPLED = {"max_new_tokens": 6, "stop_tokens": [], "temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1}


@pytest.fixture(scope="module")
def speculative(llama_source, tmp_path_factory):
    export(llama_source, folder := tmp_path_factory.mktemp("speculative") / "model", speculative=True)
    return folder


@pytest.fixture(params=["cuda", "trt"])
def backend(request, tensorrt, speculative, monkeypatch):
    if request.param == "cuda":
        with cuda_provider(monkeypatch):
            yield "cuda"
    else:
        if not (speculative / "model.engine").exists():
            run_json("build", speculative, "--max-tokens", 80)
        yield "trt"


@pytest.fixture
def calls(monkeypatch):
    """The name and arguments of each call of the driver, but for launches of kernels."""
    made, call = [], driver.call
    monkeypatch.setattr(driver, "call", lambda name, *given: made.append((name, given)) or call(name, *given))
    return made


def count(calls, name):
    return sum(made == name for made, _ in calls)


def downloads(calls):
    return [given[2] for name, given in calls if name == "cuMemcpyDtoHAsync"]


def decode(batch, position=0):
    return pack_step([Segment([3 + index], position, [index]) for index in range(batch)], 16)


def top_p(rows):
    return [RowSettings(0.8, top_p=0.9, key=index) for index in range(rows)]


def assert_samples_as_the_reference(runner, cpu, step):
    rows = top_p(len(step.logit_rows))
    expected = [reference_sample(*pair).token for pair in zip(cpu.run(step), rows, strict=True)]
    assert [sample.token for sample in runner.sample(step, rows)] == expected


def test_a_step_of_64_is_one_graph_launch_and_one_small_download_to_pinned_memory(backend, speculative, calls):
    runner, cpu = open_model(speculative, backend).runner(64), CpuModel(speculative).runner(64)
    assert_samples_as_the_reference(runner, cpu, decode(40))
    calls.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeviceSampler, "__init__", None)
        assert_samples_as_the_reference(runner, cpu, decode(64))
    assert count(calls, "cuGraphLaunch") == count(calls, "cuMemcpyHtoDAsync") == 1
    ((target, _, size, _),) = [given for name, given in calls if name == "cuMemcpyDtoHAsync"]
    assert size <= 4096
    cuda = driver.bindings()
    place = driver.call("cuPointerGetAttribute", cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, target)
    assert place == cuda.CUmemorytype.CU_MEMORYTYPE_HOST


def test_one_graph_serves_trees_chains_and_short_prompts(backend, speculative, calls):
    runner, cpu = open_model(speculative, backend).runner(4), CpuModel(speculative).runner(4)
    steps = [
        [Segment([5, 6, 7], 0, [2]), Segment([9] * 4, 0, [1])],
        [Segment([1, 2, 3, 4], 3, [2], 4, parents=[-1, 0, 0, 2]), Segment([8], 4, [1])],
        [Segment([7] * 11, 3, [2], 11), Segment([1, 2], 0, [3], 0)],
    ]
    for segments in steps:
        assert_samples_as_the_reference(runner, cpu, pack_step(segments, 16))
    assert (count(calls, "cuGraphInstantiate"), count(calls, "cuGraphLaunch")) == (1, 2)


def test_rows_that_need_their_logits_are_the_only_ones_downloaded(backend, speculative, calls):
    runner, expected = open_model(speculative, backend).runner(5), CpuModel(speculative).runner(5).run(decode(5))
    calls.clear()
    results = runner.sample(decode(5), [RowSettings(needs_logits=index in (1, 4)) for index in range(5)])
    np.testing.assert_allclose([results[1], results[4]], expected[[1, 4]], atol=1e-4)
    assert [results[index].token for index in (0, 2, 3)] == expected[[0, 2, 3]].argmax(axis=1).tolist()
    assert downloads(calls) == [5 * 20, 4 * VOCAB_SIZE, 4 * VOCAB_SIZE]
    with pytest.raises(KvplugError, match="5 rows of logits, but settings for 4"):
        runner.sample(decode(5), top_p(4))


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_with_a_draft_model(backend, speculative, calls):
    (alone,) = kvplug.LLM(speculative, backend=backend).generate([[9, 8, 7]], **SAMPLED)
    llm = kvplug.LLM(speculative, backend=backend, draft=speculative, draft_tokens=3)
    calls.clear()
    _, drafted = llm.generate([[4] * 5, [9, 8, 7]], **SAMPLED)
    assert drafted.tokens == alone.tokens
    assert drafted.stats.accepted
    assert max(downloads(calls)) < 4 * VOCAB_SIZE


def test_processors_logprobs_and_grammars_give_the_cpus_answers_and_leave_other_rows_alone(backend, speculative):
    requests = [
        SAMPLED | {"repetition_penalty": 1.5, "min_p": 0.1},
        SAMPLED | {"logprobs": 2, "prompt_logprobs": 2},
        SAMPLED | {"regex": "[a-z]{6}"},
    ]
    cpu, gpu = kvplug.LLM(speculative), kvplug.LLM(speculative, backend=backend)
    expected = [cpu.generate([[9, 8, 7]], **options)[0] for options in requests] + gpu.generate([[9, 8, 7]], **SAMPLED)
    batch = kvplug.LLM(speculative, backend=backend, draft=speculative, draft_tokens=2).batch()
    indexes = [batch.add([9, 8, 7], **options) for options in (*requests, SAMPLED)]
    chunks = [chunk for _ in range(6) for chunk in batch.step()]
    answers = [joined([chunk for chunk in chunks if chunk.index == index]) for index in indexes]
    assert answers == expected
    logprobs = [
        [entry.logprob for entry in each[1].prompt_logprobs[1:] + each[1].logprobs] for each in (answers, expected)
    ]
    np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_a_runner_keeps_its_blocks_as_it_grows_and_moves_them_as_it_shrinks(backend, speculative):
    model, cpu = open_model(speculative, backend), CpuModel(speculative).runner(4)
    runner = model.runner(2)
    for each in (runner, cpu):
        each.run(decode(2))
    runner.resize(CacheSize(4, 1, 1), {})
    np.testing.assert_allclose(runner.run(decode(2, position=1)), cpu.run(decode(2, position=1)), atol=1e-4)
    runner.resize(CacheSize(1, 1, 1), {BLOCKS: [(1, 0)]})
    moved, in_place = (pack_step([Segment([5], 2, [block])], 16) for block in (0, 1))
    np.testing.assert_allclose(runner.run(moved), cpu.run(in_place), atol=1e-4)


def test_nan_logits_fail_their_request_alone(backend, speculative, monkeypatch):
    batch, create = kvplug.LLM(speculative, backend=backend).batch(), DeviceSampler.enqueue

    def with_a_nan(sampler, stream):
        driver.call("cuMemsetD32Async", sampler._views[0].address + 4 * (VOCAB_SIZE + 7), 0xFFC00000, 1, stream)
        create(sampler, stream)

    monkeypatch.setattr(DeviceSampler, "enqueue", with_a_nan)
    for token in range(3):
        batch.add([5 + token], **SAMPLED | {"max_new_tokens": 1})
    chunks = batch.step()
    with pytest.raises(RequestError, match=r"^The model gave a logit of nan\. Its weights may be damaged") as caught:
        batch.step()
    assert (caught.value.index, [chunk.index for chunk in chunks + batch.step()]) == (1, [0, 2])


@pytest.mark.parametrize("grown", ["logits", "inputs", "table"])
def test_graphs_are_captured_again_when_what_they_point_to_grows(backend, speculative, calls, monkeypatch, grown):
    if grown == "inputs":
        monkeypatch.setattr(device_memory, "MIN_INPUT_BYTES", 2400)
    monkeypatch.setattr("kvplug.backends.buckets.MIN_TABLE_WIDTH", 1 if grown == "table" else 8)
    runner, cpu = open_model(speculative, backend).runner(8), CpuModel(speculative).runner(8)
    larger = Segment([1] * 70, 0, range(1, 6), logits=70 if grown == "logits" else 1)
    for step in (decode(1), pack_step([larger], 16), decode(1, 1), decode(1, 2)):
        assert_samples_as_the_reference(runner, cpu, step)
    assert (count(calls, "cuGraphInstantiate"), count(calls, "cuGraphLaunch")) == (2, 1)


def test_buckets_allocate_nothing_and_a_runner_is_freed_without_the_collector(backend, speculative, calls):
    runner = open_model(speculative, backend).runner(4)
    calls.clear()
    for batch in (1, 2, 4):
        runner.sample(decode(batch), top_p(batch))
    made = Counter(name for name, _ in calls)
    assert (made["cuGraphInstantiate"], made["cuMemAlloc"], made["cuMemHostAlloc"]) == (3, 0, 0)
    cache = weakref.ref(next(iter(runner.caches.values())))
    gc.disable()
    try:
        del runner
        assert cache() is None
    finally:
        gc.enable()


def test_without_a_compiler_an_engine_warns_and_samples_on_the_host(tensorrt, speculative, tmp_path, monkeypatch):
    folder = shutil.copytree(speculative, tmp_path / "copy")
    run_json("build", folder, "--max-batch", 1, "--max-tokens", 8)
    monkeypatch.setattr("kvplug.backends.device_sampler.cubin", Mock(side_effect=KvplugError("No NVRTC.")))
    with pytest.warns(UserWarning, match="sampled on the host, which is slower. No NVRTC"):
        (answer,) = kvplug.LLM(folder, backend="trt").generate([[9, 8, 7]], **SAMPLED)
    assert answer.tokens == kvplug.LLM(folder).generate([[9, 8, 7]], **SAMPLED)[0].tokens


def test_the_provider_captures_again_after_its_largest_step(cuda, speculative, calls, monkeypatch):
    with cuda_provider(monkeypatch):
        model = CudaModel(speculative)
        runner = model.runner(1)
        runner.run(decode(1))
        model.most_tokens += 1
        runner.run(decode(1))
    assert (count(calls, "cuGraphInstantiate"), count(calls, "cuGraphLaunch")) == (2, 0)


def test_a_graph_knows_whether_it_uses_the_host(cuda):
    first, second, host = empty((8,), INT8), empty((8,), INT8), pinned(8, INT8)
    copies = {
        "cuMemcpyDtoDAsync": (first.address, second.address),
        "cuMemcpyHtoDAsync": (first.address, host.ctypes.data),
        "cuMemcpyDtoHAsync": (host.ctypes.data, first.address),
    }
    graphs = [Graph(lambda stream, name=name: driver.call(name, *copies[name], 8, stream)) for name in copies]
    assert [graph.uses_host() for graph in graphs] == [False, True, True]


def test_an_integrated_gpu_may_use_what_the_page_cache_holds(emulated, monkeypatch):
    monkeypatch.setattr("kvplug.backends.device_memory.available_bytes", lambda: 7 * 1024)
    monkeypatch.setattr("kvplug.cuda.driver.device_attribute", lambda _, name: name == "INTEGRATED")
    assert free_bytes() == 7 * 1024
