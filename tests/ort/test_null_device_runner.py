"""The `cuda` back end's graphs on the real CUDA provider. What `on_null_device` calls runs in its process."""

import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import null_device
from kvplug.backends.cuda import CudaModel
from kvplug.model.folder import MODEL
from kvplug.model.sampling import RowSettings
from kvplug.model.step import Segment, pack_step
from kvplug_export import export, rewrite
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.models import DEEPSEEK, GROUPED, save_model

pytestmark = pytest.mark.slow
DECODE = [Segment([1], 0, [block]) for block in range(64)]
DRAFTS = [Segment([1, 2, 3], 0, [0], logits=3), Segment([1], 0, [1])]
WORK = ("kvplug", "provider", "library", "copy", "fill")


def two_steps(folder, segments):
    """Return the events of a step, those of the same step on another thread, and the warnings."""
    step = pack_step(segments, 16)

    def events():
        with null_device.recording() as recorded:
            runner.sample(step, [RowSettings(1.0, top_p=0.9)] * len(step.logit_rows))
        return recorded

    with null_device.skipping_kernels(), warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as other:
        warnings.simplefilter("always")
        runner = CudaModel(folder).runner(64)
        return events(), other.submit(events).result(), [str(warning.message) for warning in caught]


def work(events):
    return [event.name for event in events if event.kind in WORK]


@pytest.mark.parametrize("segments", [DECODE, DRAFTS], ids=["decode", "drafts"])
def test_any_thread_replays_a_step_and_its_sampling_in_one_graph_launch(on_null_device, llama, segments):
    first, second, warned = on_null_device(two_steps, llama, segments)
    assert not warned
    outside = [event for event in second if not event.replayed and event.kind != "wait"]
    assert [event.kind for event in outside] == ["upload", "graph", "download"]
    assert outside[-1].bytes <= 4096
    assert work(second) == work(first)
    assert work(second)[-1] == "sample"
    assert len({event.stream for event in first + second if event.kind in (*WORK, "upload", "download")}) == 1


def replays(on_null_device, folder):
    _, second, warned = on_null_device(two_steps, folder, DECODE)
    outside = [event.kind for event in second if not event.replayed and event.kind != "wait"]
    return not warned and outside == ["upload", "graph", "download"]


@pytest.mark.parametrize(
    "family, settings",
    [
        ("deepseek_v3", DEEPSEEK | {"first_k_dense_replace": 2}),
        ("qwen3", GROUPED | {"head_dim": 16}),
        ("gemma2", GROUPED | {"head_dim": 16}),
        ("gpt2", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.exhaustive
def test_other_dense_families_replay(on_null_device, tmp_path, family, settings):
    export(save_model(tmp_path / "source", family, **settings), tmp_path / "out", dtype="float16")
    assert replays(on_null_device, tmp_path / "out")


@pytest.mark.skipif(not os.environ.get("KVPLUG_GRAPHS"), reason="KVPLUG_GRAPHS is not set")
def test_a_rewritten_int4_graph_replays_and_keeps_its_logits(on_null_device, cuda, tmp_path, monkeypatch):
    rewrite(Path(os.environ["KVPLUG_GRAPHS"], "genai-llama-int4", MODEL), tmp_path / "out", max_context=128)
    assert replays(on_null_device, tmp_path / "out")
    with cuda_provider(monkeypatch):
        assert run_json("compare", tmp_path / "out", "--backend", "cuda")["passed"]


def test_a_model_whose_kernels_use_host_buffers_warns_and_is_not_replayed(on_null_device, llama_copy):
    """The provider uploads a table of pointers for a MatMul that broadcasts a batch of matrices."""
    model = onnx.load(llama_copy / MODEL, load_external_data=False)
    last = next(node for node in model.graph.node if "logits" in node.output)
    last.output[0] = "whole"
    constants = {"in groups": [-1, 7, 1, 37], "matrices": np.ones((7, 37, 37), np.float32), "in rows": [-1, 259]}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(value), name) for name, value in constants.items()
    )
    model.graph.node.append(onnx.helper.make_node("Reshape", ["whole", "in groups"], ["groups"]))
    model.graph.node.append(onnx.helper.make_node("MatMul", ["groups", "matrices"], ["mixed"]))
    model.graph.node.append(onnx.helper.make_node("Reshape", ["mixed", "in rows"], ["logits"]))
    (llama_copy / MODEL).write_bytes(model.SerializeToString())
    first, second, (warned,) = on_null_device(two_steps, llama_copy, DECODE)
    assert "cannot be captured" in warned and "host's memory" in warned
    kinds = Counter(event.kind for event in second)
    assert kinds["upload"] > 1 and not kinds["graph"]
    # The provider frees its buffers in a callback: after each run, and so also those of the capture.
    assert (sum(event.kind == "callback" for event in first), kinds["callback"]) == (2, 1)
