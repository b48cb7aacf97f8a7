"""Models with recurrent layers or shared caches on both GPU back ends, and on as much of the real ones as loads."""

import pickle
import platform
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import emulator
import kvplug
import null_device
from kvplug import KvplugError
from kvplug.backends import precompile
from kvplug.backends.cpu import CpuModel
from kvplug.backends.cuda import CudaModel
from kvplug.backends.registry import open_model
from kvplug.cuda.graphs import Graph
from kvplug.model.folder import read_manifest
from kvplug.model.sampling import RowSettings
from kvplug.model.spec import cache_output
from kvplug.model.step import Segment, pack_step
from kvplug.ops.schema import DOMAIN, FUSED_DOMAIN
from kvplug_export import export
from support.commands import run_json
from support.device import finished, python
from support.families import RECURRENT, UNEQUAL, save_family

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning")]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT-RTX is only installed on x86-64")

SIZES = ["--max-batch", 4, "--max-tokens", 64, "--max-context", 64]
QWEN = ("Qwen3.5", "float32")
SHARED = ("Gemma 4 E2B and E4B", "float32")
MODELS = [(family, "float32") for family in RECURRENT | UNEQUAL]
MODELS += [("Qwen3.5", "float16"), ("Gemma 4 E2B and E4B", "float16"), ("Nemotron-H", "float16")]
# The provider's stand-in has no bfloat16 MatMul.
BFLOAT16_MODELS = [("Qwen3.5-MoE", "bfloat16"), ("Falcon-H1", "bfloat16"), ("Gemma-3n", "bfloat16")]
# A prompt in two chunks, with a snapshot. Then three decode steps, in which another sequence starts from that.
STEPS = [
    [Segment(range(3, 15), 0, [0], slot=0)],
    [Segment(range(20, 30), 12, [0, 1], slot=0, snapshots={3: 2})],
    *(
        [
            Segment([40 + step], 22 + step, [0, 1], slot=0),
            Segment([50 + step], 16 + step, [0, 2], slot=1, initial_slot=1 if step else 2),
        ]
        for step in range(3)
    ),
]


def cases(models, *defaults):
    return [
        pytest.param(model, id=", ".join(model), marks=[] if model in defaults else [pytest.mark.exhaustive])
        for model in models
    ]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def folder_of(family, dtype):
        root = tmp_path_factory.mktemp("hybrid")
        export(save_family(root / "source", family), root / "model", dtype=dtype)
        return root / "model"

    return folder_of


def built(folder):
    if not (folder / "model.engine").exists():
        run_json("build", folder, *SIZES)
    return folder


def built_graph(folder):
    return onnx.load_from_string(pickle.loads((built(folder) / "model.engine").read_bytes())["model"]).graph


def logits_of_steps(model):
    runner = model.runner(3, num_slots=3)
    return np.concatenate([runner.run(pack_step(segments, runner.block_size)) for segments in STEPS])


def assert_passes_compare_and_replays(folder, backend, monkeypatch):
    checks = run_json("compare", folder, "--backend", backend)["checks"]
    assert {check["result"] for check in checks if check["backend"] == backend} == {"passed"}
    if read_manifest(folder).dtype != "float32":
        return
    launches, launch = [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda *arguments: launches.append(launch(*arguments)))
    found = logits_of_steps(open_model(folder, backend))
    # The first step of each size is captured. With recurrent states that is a dry run, and the step is then replayed.
    assert len(launches) == (5 if read_manifest(folder).pools else 3)
    np.testing.assert_allclose(found, logits_of_steps(CpuModel(folder)), atol=1e-4)


@pytest.mark.parametrize("model", cases(MODELS + BFLOAT16_MODELS, QWEN))
def test_an_engine_passes_compare_and_replays_its_steps(stand_in, exported, model, monkeypatch):
    folder = exported(*model)
    graph = built_graph(folder)
    assert not {"ReshapeAndCache", "XQAAttention"} & {node.op_type for node in graph.node}
    for state in read_manifest(folder).spec.all_states:
        (writer,) = [node for node in graph.node if state.name in node.input]
        assert writer.domain in (DOMAIN, FUSED_DOMAIN)
        assert cache_output(state.name) in writer.output
    assert_passes_compare_and_replays(folder, "trt", monkeypatch)


@pytest.mark.parametrize("model", cases(MODELS))
def test_the_provider_passes_compare_and_replays_its_steps(provider, exported, model, monkeypatch):
    assert_passes_compare_and_replays(exported(*model), "cuda", monkeypatch)


@pytest.mark.exhaustive
def test_a_layer_that_shares_a_cache_is_one_node_that_only_reads_it(stand_in, exported):
    graph = built_graph(exported(*SHARED))
    readers = Counter(node.op_type for node in graph.node if any("key_cache" in name for name in node.input))
    assert readers == {"AttentionLayer": 2, "SharedCacheLayer": 2}


def test_a_failed_capture_does_not_advance_a_state_twice(provider, exported, monkeypatch):
    runner = CudaModel(folder := exported(*QWEN)).runner(3, num_slots=3)
    cpu = CpuModel(folder).runner(3, num_slots=3)
    first = pack_step(STEPS[0], 16)
    np.testing.assert_allclose(runner.run(first), cpu.run(first), atol=1e-4)
    monkeypatch.setattr(Graph, "uses_host", lambda _: True)
    with pytest.warns(UserWarning, match="cannot be captured"):
        for position in (12, 13):
            step = pack_step([Segment([7], position, [0], slot=0)], 16)
            np.testing.assert_allclose(runner.run(step), cpu.run(step), atol=1e-4)


@pytest.mark.parametrize("backend", ["trt", pytest.param("cuda", marks=pytest.mark.exhaustive)])
def test_generation_with_drafts_and_a_snapshot_gives_the_cpus_tokens(stand_in, provider, exported, backend):
    folder = built(exported(*QWEN))
    options = {"max_new_tokens": 5, "stop_tokens": []}
    prompts = [list(range(3, 28)), [*range(3, 28), 9, 8]]
    llm = kvplug.LLM(folder, backend=backend, draft=folder, draft_tokens=2)
    first, second = (llm.generate([prompt], **options)[0] for prompt in prompts)
    assert first.stats.accepted and second.stats.cached_tokens
    assert [first.tokens, second.tokens] == [each.tokens for each in kvplug.LLM(folder).generate(prompts, **options)]


def test_a_bad_slot_is_refused_before_any_launch(stand_in, exported):
    runner = open_model(built(exported(*QWEN)), "trt").runner(2, num_slots=2)
    for slots, words in (((0, 2), "the pool has 2 slots"), ((1, 1), "twice")):
        step = pack_step([Segment([5], 1, [block], slot=slot) for block, slot in enumerate(slots)], 16)
        with emulator.profile() as launches, pytest.raises(KvplugError, match=words):
            runner.run(step)
        assert not launches


def test_precompile_has_every_kernel_that_a_hybrid_launches(provider, exported, monkeypatch):
    compiled = set()
    monkeypatch.setattr(precompile, "precompile_kernel", lambda kernel: compiled.add(kernel.name) or Path("cubin"))
    run_json("precompile", folder := exported(*QWEN), "--arch", "sm_90")
    model = CudaModel(folder)
    with emulator.profile() as launches:
        logits_of_steps(model)
    assert {"causal_conv", "linear_prefill", "linear_decode"} <= {launch.kernel for launch in launches} <= compiled


def events_of_a_repeated_step(folder):
    step = pack_step([Segment([1], 1, [index], slot=index) for index in range(4)], 16)
    with null_device.skipping_kernels(), warnings.catch_warnings(action="error"):
        runner = CudaModel(folder).runner(4, num_slots=4)
        runner.sample(step, [RowSettings(1.0)] * 4)
        with null_device.recording() as events:
            runner.sample(step, [RowSettings(1.0)] * 4)
    return events


@pytest.mark.parametrize("model", cases(MODELS + BFLOAT16_MODELS, QWEN, SHARED))
def test_the_real_provider_has_a_kernel_for_every_node_and_replays_one_graph(on_null_device, exported, model):
    folder = exported(*model)
    events = on_null_device(events_of_a_repeated_step, folder)
    outside = [event.kind for event in events if not event.replayed and event.kind != "wait"]
    assert outside == ["upload", "graph", "download"]
    names = Counter(event.name for event in events)
    assert names["causal_conv"] + names["linear_decode"] == len(read_manifest(folder).pools)


@on_x86
@pytest.mark.parametrize("model", cases(MODELS + BFLOAT16_MODELS))
def test_the_real_builder_takes_the_graph_around_the_plugins(exported, model):
    code = "from support.rtx import build_around_plugins; print(build_around_plugins(sys.argv[1]))"
    printed, _ = finished(python(code, folder := exported(*model), driver=False, KVPLUG_TENSORRT_RTX="1"))
    assert int(printed) >= len(read_manifest(folder).pools) + len(read_manifest(folder).caches) // 2
