"""Exported models on the real CUDA provider, over the null device. What `on_null_device` calls runs in its process."""

from collections import Counter

import numpy as np
import onnx
import pytest

import null_device
from kvplug import KvplugError
from kvplug.cuda import driver
from kvplug.cuda.graphs import Stream
from kvplug.cuda.memory import empty, uploaded
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import LOGITS, cache_output
from kvplug.model.step import Segment, pack_step
from kvplug.ort.binding import caches_in_place
from kvplug.ort.cuda_session import OLDEST, bind_views, create_cuda_session, run_options
from kvplug.ort.session import quiet_options

pytestmark = pytest.mark.slow
BLOCKS, BLOCK_SIZE = 3, 4
STEP = pack_step([Segment([5, 6, 7], 0, [2], logits=2), Segment([8], 0, [1])], BLOCK_SIZE)
LAUNCHES = ("kvplug", "provider", "library", "copy", "fill")


class Bound:
    """A session with STEP, caches of ones and the logits bound."""

    def __init__(self, folder, options=None, **keywords):
        manifest = read_manifest(folder)
        self.session = create_cuda_session(folder / MODEL, options or quiet_options(), **keywords)
        self.caches = {
            state.name: uploaded(np.ones(state.shape(BLOCKS, BLOCK_SIZE), state.element_type))
            for state in manifest.spec.states
        }
        self.inputs = {name: uploaded(array) for name, array in STEP.inputs().items()} | self.caches
        self.outputs = {cache_output(name): cache for name, cache in self.caches.items()}
        self.outputs[LOGITS] = empty((len(STEP.logit_rows), manifest.vocab_size), np.dtype(np.float32))
        self.binding = self.session.io_binding()
        bind_views(self.binding, 0, self.inputs, self.outputs)

    def run(self, options=None):
        with null_device.recording() as events, caches_in_place():
            self.session.run_with_iobinding(self.binding, options)
        return events


def kinds(events):
    return Counter(event.kind for event in events)


def launches(events):
    return [(event.kind, event.name) for event in events if event.kind in LAUNCHES]


def second_step(folder):
    with driver.on_device(0):
        bound = Bound(folder)
        bound.run()
        return bound.run()


def optimised_ops(folder, path):
    options = quiet_options()
    options.optimized_model_filepath = str(path)
    create_cuda_session(folder / MODEL, options)
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def written_slots(folder):
    with driver.on_device(0):
        bound = Bound(folder)
        bound.run()
        return [np.flatnonzero((cache.download() != 1).any(axis=(2, 3))).tolist() for cache in bound.caches.values()]


def ordinary_and_replayed(folder):
    with driver.on_device(0):
        stream = Stream()
        bound = Bound(folder, stream=stream.handle)
        queued = run_options(wait=False)
        ordinary = bound.run(queued)
        assert {event.stream for event in ordinary if event.kind in LAUNCHES} == {stream.handle}
        mode = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        driver.call("cuStreamBeginCapture", stream.handle, mode)
        bound.run(queued)
        graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream.handle), 0)
        with null_device.recording() as replay:
            driver.call("cuGraphLaunch", graph, stream.handle)
        return ordinary, replay


def test_a_step_stays_on_the_device_and_on_one_stream(on_null_device, llama):
    events = on_null_device(second_step, llama)
    assert {"kvplug", "provider", "library"} <= kinds(events).keys()
    assert not {"upload", "download", "callback", "allocation"} & kinds(events).keys()
    assert len({event.stream for event in events if event.kind in LAUNCHES}) == 1


@pytest.mark.exhaustive
def test_the_oldest_provider_is_kept_from_its_norm_kernel_that_sums_in_16_bits(on_null_device, llama):
    with null_device.Process(OLDEST) as on_the_oldest:
        names = [name for _, name in launches(on_the_oldest(second_step, llama))]
    assert sum("cuApplyLayerNorm" in name for name in names) == 5
    assert not any("SkipLayerNormKernel" in name for name in names)


def test_the_optimised_graph_has_no_memcpy_node(on_null_device, llama, tmp_path):
    ops = on_null_device(optimised_ops, llama, tmp_path / "optimised.onnx")
    assert ops["MatMul"] and not [name for name in ops if name.startswith("Memcpy")]


def test_a_step_writes_its_slots_of_every_cache_in_place(on_null_device, llama):
    assert on_null_device(written_slots, llama) == [[4, 8, 9, 10]] * 4


def test_a_model_that_copies_its_cache_is_an_error(on_null_device, llama_copy):
    model = onnx.load(llama_copy / MODEL, load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "ReshapeAndCache").input[1] = "detour"
    model.graph.node.insert(0, onnx.helper.make_node("Relu", ["key_cache.0"], ["detour"]))
    (llama_copy / MODEL).write_bytes(model.SerializeToString())
    with pytest.raises(KvplugError, match="copies a whole cache"):
        on_null_device(second_step, llama_copy)


def test_a_replay_is_one_graph_launch_with_all_the_steps_work(on_null_device, llama):
    ordinary, replay = on_null_device(ordinary_and_replayed, llama)
    assert kinds(replay)["graph"] == 1
    assert launches(event for event in replay if event.replayed) == launches(replay) == launches(ordinary) != []
