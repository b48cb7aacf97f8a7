"""An exported model's engine: building it, and generating with it."""

import json
import math
import os
import pickle
import re
import shutil
import signal
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import emulator
import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel, CpuRunner
from kvplug.backends.device_memory import free_bytes
from kvplug.backends.trt import TrtModel, TrtRunner
from kvplug.cuda import driver
from kvplug.cuda.memory import empty
from kvplug.files import cache_folder
from kvplug.model.folder import read_manifest
from kvplug.model.spec import StateSpec
from kvplug.model.step import Segment, pack_step
from kvplug.trt.builder import build_engine
from kvplug.trt.engine import Context
from kvplug.trt.profiles import Memory, choose_sizes, profiles
from kvplug_export.engine import card_memory
from support.commands import run, run_json
from support.models import contents, greedy, load_source, set_attribute

SMALL = ["--max-batch", 3, "--max-tokens", 24, "--max-context", 100, "--block-size", 8]
PROMPTS = [list(range(3, 53)), [9, 8, 7], [40] * 17, [5], [77, 78]]
FREE = {"max_new_tokens": 6, "stop_tokens": []}


@pytest.fixture
def built(tensorrt, llama_copy):
    run_json("build", llama_copy, *SMALL)
    return llama_copy


@pytest.fixture(scope="module")
def expected(llama_source):
    source = load_source(llama_source)
    return [greedy(source, prompt, 6)[0] for prompt in PROMPTS]


def generated(folder):
    return [answer.tokens for answer in kvplug.LLM(folder, backend="trt").generate(PROMPTS, **FREE)]


def test_greedy_tokens_equal_the_sources_though_the_prompts_pass_every_limit(built, expected):
    assert generated(built) == expected


def test_prompts_that_together_pass_the_engines_tokens_are_split_over_steps(tensorrt, llama_copy, monkeypatch):
    run_json("build", llama_copy, "--max-tokens", 256)
    prompts, options = np.random.default_rng(0).integers(3, 259, (10, 100)).tolist(), FREE | {"max_new_tokens": 1}
    sizes, sample = [], TrtRunner.sample
    monkeypatch.setattr(
        TrtRunner, "sample", lambda runner, step, rows: sizes.append(len(step.input_ids)) or sample(runner, step, rows)
    )
    ours, cpu = (kvplug.LLM(llama_copy, backend=name).generate(prompts, **options) for name in ("trt", "cpu"))
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in cpu]
    assert sum(sizes) == 1000 and max(sizes) <= 256


def test_every_node_runs_in_its_plugin_and_decode_replays_a_graph(stand_in, llama_copy, expected, monkeypatch):
    from kvplug.trt.plugin import Plugin

    run_json("build", llama_copy, *SMALL)
    enqueues, enqueue = Counter(), Plugin.enqueue
    monkeypatch.setattr(
        Plugin, "enqueue", lambda self, *given: enqueues.update([self.plugin_name]) or enqueue(self, *given)
    )
    with emulator.profile() as launches:
        (answer,) = (llm := kvplug.LLM(llama_copy, backend="trt")).generate(PROMPTS[1:2], **FREE)
    assert answer.tokens == expected[1]
    # Two layers. Six steps launch; the prompt and the first decode enqueue, and so do their captures.
    kernels = {"schedule": 6, "prepare_layer": 12, "plain_attention": 12, "sample": 6}
    assert Counter(launch.kernel for launch in launches) == kernels
    assert enqueues == {"AttentionSchedule": 4, "AttentionLayer": 8}
    assert llm.generate(PROMPTS[3:4], **FREE)[0].tokens == expected[3]
    assert enqueues == {"AttentionSchedule": 4, "AttentionLayer": 8}  # the pool was kept, and its graph with it


def test_a_step_that_cannot_be_captured_still_runs(built, expected, monkeypatch):
    monkeypatch.setattr("kvplug.backends.gpu.Graph", Mock(side_effect=KvplugError("No.")))
    with pytest.warns(UserWarning, match="cannot be captured") as caught:
        assert kvplug.LLM(built, backend="trt").generate(PROMPTS[1:2], **FREE)[0].tokens == expected[1]
    assert len(caught) == 1


def test_one_captured_graph_serves_several_sets_of_lengths(built, monkeypatch):
    tables = np.arange(39).reshape(3, 13).tolist()
    pools = [TrtModel(built).runner(39), CpuRunner(CpuModel(built), 39, 8)]

    def logits(*segments):
        ours, cpu = (runner.run(pack_step(segments, 8)) for runner in pools)
        np.testing.assert_allclose(ours, cpu, atol=1e-4)

    for table in tables:
        for start in range(0, 96, 24):
            logits(Segment(range(start, start + 24), start, table))
    logits(*(Segment([1], 2, table[:1]) for table in tables))
    monkeypatch.setattr(Context, "enqueue", None)
    for lengths in ([96, 0, 50], [7, 8, 95], [33, 33, 33]):
        logits(*(Segment([length], length, table) for length, table in zip(lengths, tables, strict=True)))


def test_plugins_that_work_in_place_on_a_copy_of_the_pool_are_an_error(built, monkeypatch):
    runner, bind = TrtModel(built).runner(1), Context.bind
    copy = empty(runner.caches["key_cache.1"].shape, runner.caches["key_cache.1"].dtype)
    copied = dict.fromkeys(["key_cache.1", "key_cache.1.out"], copy)
    monkeypatch.setattr(Context, "bind", lambda context, views: bind(context, views | copied))
    with pytest.raises(KvplugError, match="copies a whole cache"):
        runner.run(pack_step([Segment([1], 0, [0])], 8))


def test_an_engine_without_plugins_generates_too(tensorrt, llama_copy, expected):
    assert not run_json("build", llama_copy, "--no-plugins", *SMALL)["plugins"]
    assert generated(llama_copy) == expected
    assert "without plugins" in run_json("compare", llama_copy, "--backend", "trt")["backends"]["trt"]


def test_a_step_or_a_prompt_outside_the_profile_names_the_flag(built):
    model, table = TrtModel(built), list(range(14))
    for segments, words in [
        ([Segment([1] * 25, 0, table)], "A step has 25 tokens, but the engine takes 24. .* --max-tokens"),
        ([Segment([1], 0, [block]) for block in range(4)], "4 sequences, but the engine takes 3. .* --max-batch"),
        ([Segment([1], 100, table)], "101 tokens, but the engine takes 100. .* --max-context"),
    ]:
        with pytest.raises(KvplugError, match=words):
            model.runner(14).run(pack_step(segments, 8))
    with pytest.raises(KvplugError, match="--num-blocks"):
        model.runner(40)
    llm = kvplug.LLM(built, backend="trt")
    with pytest.raises(KvplugError, match=r"prompt 0 has 101 tokens, but the engine takes 100\. .* --max-context"):
        llm.generate([[1] * 101])
    assert len(llm.generate([[1] * 99], **FREE)[0].tokens) == 2


def test_an_engine_that_is_missing_stale_or_damaged_says_to_build(built):
    def error():
        return run_json("generate", built, "Hi", "--backend", "trt", status=1)["error"]

    set_attribute(built, "window", 5)
    assert "model.onnx has changed since model.engine was built. Run `kvplug build` again" in error()
    (built / "model.engine").write_bytes((built / "model.engine").read_bytes()[:999])
    assert "Build it again with `kvplug build`" in error()
    (built / "model.engine").unlink()
    assert "has no model.engine. Make it with: kvplug build" in error()


def test_an_engine_of_another_version_or_with_an_unknown_plugin_says_so(stand_in, llama_copy):
    run_json("build", llama_copy, *SMALL)
    stored = pickle.loads((path := llama_copy / "model.engine").read_bytes())
    path.write_bytes(pickle.dumps(stored | {"version": "10.8.0"}))
    with pytest.raises(KvplugError, match=r"got 10\.8\.0\. An engine loads only in the version of TensorRT"):
        TrtModel(llama_copy)
    next(iter(stored["layers"].values())).identity = ("Other", "1", "")
    path.write_bytes(pickle.dumps(stored))
    with pytest.raises(KvplugError, match=r"Cannot find plugin: Other.* needs all its plugins registered"):
        TrtModel(llama_copy)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("--max-batch 9 --max-tokens 8", "--max-batch is 9, but cannot be more than --max-tokens, 8"),
        ("--max-context 201", "the model's context is 200"),
        ("--num-blocks 3", "one sequence of 200 tokens needs 13"),
        ("--num-blocks 9000000", "TensorRT's limit for a tensor. Lower --num-blocks to 8388607"),
        ("--no-plugins --num-blocks 8388607", "Lower --num-blocks to 8388591"),
        ("--no-plugins --max-batch 1024 --max-tokens 2048", "Lower --max-batch, --max-tokens or --max-context"),
        ("--no-plugins --alias-caches", "does not apply"),
        ("-o {folder}/model.onnx", "must end in .engine"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(tensorrt, llama_copy, arguments, words):
    before = contents(llama_copy)
    assert words in run_json("build", llama_copy, *arguments.format(folder=llama_copy).split(), status=1)["error"]
    assert contents(llama_copy) == before


@pytest.mark.parametrize(
    "given, flag",
    [
        ({"num_blocks": 2**23}, "num_blocks"),
        ({"max_context": 2**27}, "max_context"),
        ({"max_context": 2**27, "num_blocks": 2**23}, "max_context"),
        ({"block_size": 2**27}, "block_size"),
        ({"max_batch": 2**13, "max_tokens": 2**13}, "max_batch"),
        ({"max_batch": 2**10, "max_context": 2**25}, "max_batch"),
        ({"max_tokens": 2**28}, "max_tokens"),
    ],
    ids=str,
)
def test_a_tensor_past_tensorrts_limit_names_a_flag_and_a_value_that_fit(llama, given, flag):
    manifest = replace(read_manifest(llama), max_context=2**30, vocab_size=2**18)
    remedy = rf"more than 2\^31 - 1 elements.* Lower --{flag.replace('_', '-')} to (\d+)"
    with pytest.raises(KvplugError, match=remedy) as caught:
        choose_sizes(manifest, True, **given)
    lowered = given | {"num_blocks": None, flag: int(re.search(remedy, str(caught.value))[1])}
    for profile in profiles(manifest.spec, sizes := choose_sizes(manifest, True, **lowered)):
        assert max(math.prod(shapes.max) for shapes in profile.values()) < 2**31
    assert sizes.max_rows * manifest.vocab_size < 2**31


def test_the_default_cache_and_context_fit_beside_the_weights(llama):
    """The caches are Llama-3-8B's, of 2 MiB a block, and its weights take 15 GiB."""
    caches = [StateSpec(kind, layer, "float16", 8, 128) for kind in ("key", "value") for layer in range(32)]
    manifest = replace(read_manifest(llama), caches=caches, max_context=8192)

    def chosen(gib, **given):
        sizes = choose_sizes(manifest, True, Memory(card=gib * 2**30, weights=15 * 2**30), **given)
        return sizes.num_blocks, sizes.max_context

    assert [chosen(gib) for gib in (180, 24, 17)] == [(32768, 8192), (3379, 8192), (153, 153 * 16)]
    assert chosen(17, max_context=8192) == (512, 8192)
    assert chosen(16, max_context=64, num_blocks=9) == (9, 64)
    with pytest.raises(KvplugError, match=r"weights take 15\.0 GiB of the card's 16\.0, .* --weights int4"):
        chosen(16)


def test_build_reads_the_cards_memory(tensorrt, llama_copy, monkeypatch):
    weights = card_memory(llama_copy, plugins=True).weights
    card, call = int((weights + 20.5 * 16 * read_manifest(llama_copy).spec.bytes_per_token) / 0.9), driver.call
    monkeypatch.setattr(driver, "call", lambda name, *given: card if name == "cuDeviceTotalMem" else call(name, *given))
    assert run_json("build", llama_copy, "--max-tokens", 8)["num_blocks"] == 20


def test_the_largest_pool_leaves_room_on_the_device(built):
    model = TrtModel(built)
    assert 0.8 < model.limits.device_blocks * 8 * model.manifest.spec.bytes_per_token / free_bytes() < 0.95


def test_a_failed_build_leaves_the_earlier_engine(built):
    set_attribute(built, "sinks", [1.0])
    before = contents(built)
    assert "sinks has 1 values" in run_json("build", built, *SMALL, status=1)["error"]
    assert contents(built) == before


def test_progress_is_reported_and_ctrl_c_stops_the_build(tensorrt, llama, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    manifest, stages = read_manifest(llama), []
    ranges = profiles(manifest.spec, choose_sizes(manifest, True, max_tokens=8))

    def progress(stage):
        stages.append(stage)
        if len(stages) == 2:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        build_engine(llama / "model.onnx", ranges, progress=progress)
    assert stages[0] == "Parsing the model"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_timings_are_kept_for_the_next_build_and_damage_is_survived(stand_in, llama_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPLUG_CACHE", str(tmp_path))
    for _ in range(2):
        run_json("build", llama_copy, *SMALL)
    (path,) = (cache_folder() / "timings").iterdir()
    assert path.read_bytes() == b"timings:.."  # the stand-in adds a dot a build
    path.write_bytes(b"junk")
    run_json("build", llama_copy, *SMALL)
    assert path.read_bytes() == b"timings:."


def test_a_serving_host_needs_only_the_engine_and_the_manifest(built, expected, tmp_path):
    (tmp_path / "serving").mkdir()
    for name in ("model.engine", "kvplug.json"):
        shutil.copy(built / name, tmp_path / "serving")
    assert kvplug.LLM(tmp_path / "serving", backend="trt").generate(PROMPTS[3:4], **FREE)[0].tokens == expected[3]


def test_compare_names_the_back_ends_that_ran(built):
    report = run_json("compare", built)
    assert {"cpu", "trt"} <= report["backends"].keys()
    assert report["backends"].keys() | report["not_run"].keys() == {"cpu", "cuda", "trt"}
    assert Counter(check["backend"] for check in report["checks"])["trt"] == 4
    assert "PASSED on trt: model.engine with plugins, in TensorRT" in run("compare", built, "--backend", "trt").stdout


def test_compare_with_trt_fails_unless_the_saved_engine_ran(tensorrt, llama):
    assert "has no model.engine" in run_json("compare", llama, "--backend", "trt", status=1)["error"]
    assert "has no model.engine" in run_json("compare", llama)["not_run"]["trt"]


def test_compare_names_the_first_layer_that_differs(stand_in, llama_copy):
    run_json("build", llama_copy, *SMALL)
    stored = pickle.loads((path := llama_copy / "model.engine").read_bytes())
    first_attention = list(stored["layers"].values())[1]
    first_attention.fields = [(name, data + (name == "scale"), kind) for name, data, kind in first_attention.fields]
    path.write_bytes(pickle.dumps(stored))
    result = run("compare", llama_copy, "--json")
    assert result.stderr.splitlines()[-1] == (
        "kvplug: key_cache.1.out differs on trt from the lowered model's. The first layer whose cache differs is 1."
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["first_differing_layer"]) == (1, 1)
    assert {check["backend"] for check in report["checks"] if check["different"]} == {"trt"}


def test_bench_times_a_model_on_each_back_end(built):
    arguments = ["--backend", "cpu", "--backend", "trt", "--context", 30, "--batch", 2, "--rounds", 1]
    prefill, decode = run_json("bench", built, *arguments)["steps"]
    assert (prefill["title"], decode["title"]) == ("prefill of 24", "decode, 2 x 30")
    assert decode["speedup"]["trt"] == pytest.approx(decode["milliseconds"]["cpu"] / decode["milliseconds"]["trt"])
    assert decode["largest_logit_difference"] < 1e-4


def test_bench_times_each_plugins_enqueue(tensorrt):
    times = run_json("bench", "--backend", "trt", "--rounds", 1)["enqueues"]
    assert [(time["op"], time["launches"]) for time in times] == [
        ("ReshapeAndCache", 1),
        ("XQAAttention", 2),
        ("MergeAttention", 1),
    ]
    for time in times:
        spent = time["microseconds"]
        assert time["over_bare_launch"]["enqueue"] == pytest.approx(spent["enqueue"] / spent["bare launch"])
