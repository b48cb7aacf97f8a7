"""Window layers free the blocks behind their window."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.backends.registry import open_model
from kvplug.backends.trt import TrtModel
from kvplug.backends.windows import find_windows, split_windows
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import StateSpec
from kvplug.model.step import Segment, pack_step
from kvplug.ort.passes import for_cpu
from kvplug.runtime.engine import Engine
from kvplug.trt.engine import Engine as TrtEngine
from kvplug_export import export
from support import faults
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.families import save_family
from support.fusion import assert_fusing_changes_nothing
from support.toy_model import VOCAB_SIZE, BlindModel, Greedy, ToyModel, run_step, run_to_the_end

FORMAT_3 = Path(__file__).parents[1] / "stored/format3"
TEXT, OTHER = np.random.default_rng(2).integers(VOCAB_SIZE, size=(2, 4000)).tolist()
WINDOW, FULL = "sliding_attention", "full_attention"
LONG = {"max_position_embeddings": 4096, "sliding_window": 128}
MODELS = {
    "windows alone": ("Mistral", LONG | {"num_hidden_layers": 1}),
    "three to one": ("Ministral", LONG | {"num_hidden_layers": 4, "layer_types": [WINDOW, WINDOW, FULL, WINDOW]}),
}


@pytest.fixture(scope="module")
def exported(exported_family, tmp_path_factory):
    @cache
    def folder_of(name):
        if name == "shared caches":
            return exported_family("Gemma 4 E2B and E4B")[1]
        family, settings = MODELS[name]
        root = tmp_path_factory.mktemp("windows")
        export(save_family(root / "source", family, **settings), root / "model")
        return root / "model"

    return folder_of


def unsplit(folder, prompt, count):
    """The tokens of the stored graph, whose window layers keep every block."""
    return run_to_the_end(Engine(CpuModel(folder, 1)), Greedy(prompt, count))[0].answer


@pytest.mark.parametrize("name", ["three to one", pytest.param("windows alone", marks=pytest.mark.exhaustive)])
def test_a_window_of_128_generates_3000_tokens_in_the_memory_of_1024(exported, name):
    llm = kvplug.LLM(folder := exported(name), threads=1, cache_tokens=1024)
    options = {"max_new_tokens": 3000, "stop_tokens": [], "temperature": 1.0, "seed": 0}
    (answer,) = llm.generate([[5, 6, 7]], **options)
    runner = llm._shared.engine._runners.current
    assert sum(cache.nbytes for cache in runner.caches.values()) <= 1024 * read_manifest(folder).spec.bytes_per_token
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvplug.backends.cpu.window_pass", lambda manifest, _: (manifest, None))
        (expected,) = kvplug.LLM(folder, threads=1).generate([[5, 6, 7]], **options)
    assert len(answer.tokens) == 3000
    assert answer.tokens == expected.tokens


def test_a_request_is_refused_by_what_its_full_layers_leave(exported):
    """Four layers of 64 blocks, less three of 8 for the window and 4 for a step."""
    llm = kvplug.LLM(exported("three to one"), threads=1, cache_tokens=1024)
    assert len(llm.generate([[5] * 3520], max_new_tokens=1)[0].tokens) == 1
    with pytest.raises(KvplugError, match=r"needs a cache of 3521 tokens, but there can be at most 3520.*cache_tokens"):
        llm.generate([[5] * 3521], max_new_tokens=1)


def gemma_4_shaped():
    """E2B's 15 caches that are not shared: four of heads of 256 with a window of 512, for each one of 512."""
    model = BlindModel(block_size=16, max_context=2**17, max_blocks=10**6, usual_blocks=10**6)
    shapes = [(512, 0) if layer % 5 == 4 else (256, 512) for layer in range(15)]
    caches = [
        StateSpec(kind, layer, "float16", 1, size, window)
        for layer, (size, window) in enumerate(shapes)
        for kind in ("key", "value")
    ]
    model.manifest = replace(model.manifest, caches=caches)
    return model, sum(2 * cache.row_size * (cache.window or 2**15) for cache in caches)


@pytest.mark.parametrize("cache_tokens", [2**15, 12_000])
def test_a_gemma_4_shaped_cache_at_32k_tokens_is_within_a_fifth_of_the_least(cache_tokens):
    model, least = gemma_4_shaped()
    prompt = np.random.default_rng(0).integers(VOCAB_SIZE, size=2**15 - 599).tolist()
    (sequence,) = run_to_the_end(Engine(model, cache_tokens), Greedy(prompt, 600))
    assert (len(sequence.answer), sequence.error) == (600, None)
    for size in model.sizes:
        shapes = model.manifest.spec.shapes(size._asdict() | {"block_size": 16})
        assert sum(2 * np.prod(shapes[cache.name]) for cache in model.manifest.caches) <= 1.2 * least
    assert len(model.sizes) <= 4


@pytest.mark.exhaustive
def test_an_exported_gemma_4_holds_as_little_at_32k_tokens(tmp_path):
    """It has E2B's pattern of layers, window and shared caches, and heads a sixteenth of the size."""
    layers = {"num_hidden_layers": 10, "layer_types": ([WINDOW] * 4 + [FULL]) * 2, "num_kv_shared_layers": 5}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "global_head_dim": 32}
    settings = layers | heads | {"sliding_window": 512, "max_position_embeddings": 2**17}
    export(save_family(tmp_path / "source", "Gemma 4 E2B and E4B", **settings), tmp_path / "model")
    llm = kvplug.LLM(tmp_path / "model", threads=1, cache_tokens=2**15)
    prompt = np.random.default_rng(0).integers(200, size=2**15 - 99).tolist()
    assert len(llm.generate([prompt], max_new_tokens=100, stop_tokens=[])[0].tokens) == 100
    least = 2 * 4 * (4 * 16 * 512 + 32 * 2**15)
    assert least < sum(cache.nbytes for cache in llm._shared.engine._runners.current.caches.values()) <= 1.2 * least


def test_a_folder_from_before_the_pass_frees_its_blocks():
    """The stored model has a window of 16."""
    engine = Engine(open_model(FORMAT_3, threads=1))
    engine.add(sequence := Greedy([5, 6, 7], 60))
    held = []
    while not sequence.finished:
        run_step(engine)
        held.append(engine.stats().used_tokens)
    assert max(held) == 32
    assert sequence.answer == unsplit(FORMAT_3, [5, 6, 7], 60)


def layer_tables(folder):
    """Return the slots and block table of each layer that is one node on the CPU."""
    graph = onnx.load(folder / MODEL, load_external_data=False)
    split_windows(graph, 200)
    nodes = onnx.load_from_string(for_cpu(ir.from_proto(graph), fused=True, threads=1).model).graph.node
    return [node.input[7:9] for node in nodes if node.op_type.endswith("DecoderLayer")]


WINDOW_TABLES, FULL_TABLES = ["window_slot_mapping", "window_block_table"], ["slot_mapping", "block_table"]


def test_a_layer_that_is_one_node_reads_the_table_of_its_own_pool(exported):
    assert layer_tables(exported("three to one")) == [WINDOW_TABLES, WINDOW_TABLES, FULL_TABLES, WINDOW_TABLES]


def test_a_layer_whose_cache_another_reads_is_not_made_one_node(exported, tmp_path):
    def share(graph):
        first, *_, last = faults.attentions(graph)
        for index in (1, 2):
            last.replace_input_with(index, first.inputs[index])

    folder = faults.planted(share, exported("three to one"), tmp_path)
    assert layer_tables(folder) == [WINDOW_TABLES, FULL_TABLES]
    assert_fusing_changes_nothing(folder)


def test_memory_goes_back_to_window_layers_for_many_short_sequences():
    engine = Engine(model := ToyModel(window=8, max_context=200), cache_tokens=64)
    sequences = run_to_the_end(engine, Greedy(TEXT[:90], 10))
    long_one = model.sizes[-1]
    sequences += run_to_the_end(engine, *(Greedy(OTHER[at : at + 3], 5) for at in range(0, 70, 10)))
    assert long_one.num_blocks > 16 > long_one.num_window_blocks
    assert [len(step.seq_lens) for step in model.steps[-4:]] == [7] * 4
    assert engine.stats().preemptions == 0
    assert all(sequence.answer == model.alone(sequence.prompt, sequence.count) for sequence in sequences)


@pytest.mark.parametrize("full", [True, False])
def test_prefixes_outlast_the_blocks_that_a_long_answer_passes_through(full):
    """The next turn, and another question after the same start, though the pool holds a third of what was written."""
    model = BlindModel(full=full, window=128, block_size=16, max_context=9000, max_tokens=256)
    engine = Engine(model, cache_tokens=4096 if full else 2048)
    (first,) = run_to_the_end(engine, Greedy(TEXT[:1100], 4000))
    later = run_to_the_end(engine, Greedy(first.tokens + OTHER[:20], 1), Greedy(TEXT[:1024] + OTHER[:50], 1))
    assert [sequence.prefix_hits for sequence in later] == [5088, 1024]


def test_a_place_where_prompts_diverged_is_kept_however_long_they_go_on(monkeypatch):
    monkeypatch.setattr("kvplug.runtime.cache.window.PROMPT_TAIL", 8)
    engine = Engine(ToyModel(full=False, window=8, max_context=400, max_tokens=8), cache_tokens=96)
    prompts = [[*TEXT[:40], token, *OTHER[:200]] for token in range(3)]
    assert [run_to_the_end(engine, Greedy(prompt, 1))[0].prefix_hits for prompt in prompts] == [0, 0, 40]


def test_a_sequence_holds_its_window_and_no_more():
    engine = Engine(ToyModel(full=False, window=8))
    engine.add(sequence := Greedy(TEXT[:3], 50))
    held = []
    while not sequence.finished:
        run_step(engine)
        held.append(engine.stats().used_tokens)
    assert max(held) == 12


def test_a_cache_takes_the_widest_window_of_its_readers(exported):
    graph = onnx.load(exported("shared caches") / MODEL, load_external_data=False)
    assert find_windows(graph, 200) == {"key_cache.0": 9, "value_cache.0": 9}
    assert find_windows(graph, 9) == {}
    *_, reader = (node for node in graph.graph.node if node.input[1:2] == ["key_cache.0.out"])
    (window,) = (attribute for attribute in reader.attribute if attribute.name == "window")
    window.i = 30
    assert find_windows(graph, 200) == {"key_cache.0": 30, "value_cache.0": 30}
    window.i = 0
    before = graph.SerializeToString()
    split_windows(graph, 200)
    assert graph.SerializeToString() == before


def test_a_session_of_the_users_own_has_the_documented_inputs(exported):
    folder = exported("shared caches")
    session = kvplug.ort.create_session(folder / MODEL)
    assert [value.name for value in session.get_inputs()] == read_manifest(folder).spec.input_names
    assert "window_block_table" in open_model(folder).manifest.spec.input_names


def test_a_freed_block_inside_the_window_is_refused(exported):
    runner = open_model(exported("shared caches"), threads=1).runner(2)
    runner.run(pack_step([Segment([1], 24, [0, 1], window_blocks=[-1, 1])], 16))
    with pytest.raises(KvplugError, match=r"block_table\[0, 0\] is -1"):
        runner.run(pack_step([Segment([1], 23, [0, 1], window_blocks=[-1, 1])], 16))


@pytest.mark.parametrize("name", ["shared caches", pytest.param("windows alone", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("backend", ["cuda", "trt"])
def test_both_gpu_back_ends_free_blocks_and_divide_their_memory_anew(
    tensorrt, exported, name, backend, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_CHUNK_BLOCKS", 1)
    folder = shutil.copytree(exported(name), tmp_path / "model")
    cache_tokens, length = (64, 78) if name == "shared caches" else (144, 158)
    prompt = np.random.default_rng(0).integers(200, size=length).tolist()
    options = {"max_new_tokens": 3 if name == "shared caches" else 5, "stop_tokens": []}
    if backend == "trt":
        run_json("build", folder, "--max-batch", 2, "--max-tokens", 80, "--max-context", 200)
    with cuda_provider(monkeypatch):
        llm = kvplug.LLM(folder, backend=backend, cache_tokens=cache_tokens)
        (start,) = llm.generate([prompt[:40]], **options)
        (answer,) = llm.generate([prompt], **options)
    assert answer.stats.cached_tokens == 32
    assert start.tokens == unsplit(folder, prompt[:40], len(start.tokens))
    assert answer.tokens == unsplit(folder, prompt, len(answer.tokens))


def test_an_engine_for_the_users_own_code_has_the_documented_inputs(tensorrt, exported, tmp_path):
    folder = shutil.copytree(exported("shared caches"), tmp_path / "model")
    run_json("build", folder, "--max-batch", 1, "--max-tokens", 8, "-o", tmp_path / "own.engine")
    assert set(TrtEngine((tmp_path / "own.engine").read_bytes()).inputs) == set(read_manifest(folder).spec.input_names)
    # One from before the window pass is the same, and still runs.
    shutil.copy(tmp_path / "own.engine", folder / "model.engine")
    (sequence,) = run_to_the_end(Engine(TrtModel(folder), 32), Greedy(range(5, 17), 2))
    assert sequence.answer == unsplit(folder, range(5, 17), 2)
