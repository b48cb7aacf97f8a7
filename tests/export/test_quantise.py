"""`kvplug quantise`, and the weights that it stores."""

import errno
import shutil
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.graph.toolkit import kind, matmul_weight
from kvplug.model.folder import CHAT_TEMPLATE, GENERATION_CONFIG, MANIFEST, MODEL, TOKENIZER, WEIGHTS, read_manifest
from kvplug_export import export, lower, quantise, rewrite
from kvplug_export.io.onnx_files import load_model
from kvplug_export.quantisation.layers import cut_into_layers
from kvplug_export.quantisation.storage import weight_read_by
from kvplug_export.verify.replay import replay
from kvplug_export.verify.sequences import SAMPLE, Passage
from support import faults
from support.commands import run, run_json
from support.decoders import Decoder, save, write_tokenizer
from support.families import save_family
from support.models import DEEPSEEK, byte_tokenizer, contents, save_model, scale_weights
from support.quantised import FORMATS, SIZES, quantised_copy

pytestmark = pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning", "ignore:.* get 8 bits")

STORED = Path(__file__).parents[1] / "stored"
SETTINGS = SIZES | {"initializer_range": 0.05, "tie_word_embeddings": True}
MODELS = {
    "llama": SETTINGS,
    "mixtral": SETTINGS | {"num_local_experts": 4},
    "gpt2": {"hidden_size": 64, "num_attention_heads": 4, "initializer_range": 0.05},
    "gpt_oss": SETTINGS | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v3": DEEPSEEK | {"hidden_size": 96, "moe_intermediate_size": 32, "initializer_range": 0.05},
}
STORED_TYPES = {"int8": {"INT8"}, "int4": {"INT4", "INT8"}, "fp8": {"FLOAT8E4M3FN", "INT8"}}
LARGEST_DISTANCE = {"int8": 0.03, "int4": 0.2, "fp8": 0.1}
USUAL = {("llama", "float32", "fp8"), ("mixtral", "bfloat16", "int4")}
CASES = [
    *product(("llama", "mixtral"), ("float32", "float16", "bfloat16"), STORED_TYPES),
    *product(("gpt2", "gpt_oss", "deepseek_v3"), ["float32"], ["int4"]),
]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(SAMPLE.read_text(encoding="utf-8")[:400], encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @cache
    def folder_of(model_type="llama", dtype="float32"):
        root = tmp_path_factory.mktemp("plain")
        byte_tokenizer().save_pretrained(save_model(root / "source", model_type, **MODELS[model_type]))
        export(root / "source", root / "model", dtype=dtype)
        return root / "model"

    return folder_of


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("kvplug_export.quantisation.texts.MOST_TOKENS", 1000)


def distance(folder, original):
    passages = [Passage(np.arange(3, 43), 0)]
    found, expected = ([row.logits for row in replay(CpuModel(each), passages)] for each in (folder, original))
    errors = np.linalg.norm(np.subtract(found, expected), axis=1) / np.linalg.norm(expected, axis=1)
    return np.median(errors)  # a few tokens get other experts


def quantised_weights(folder):
    return [weight for weight in map(weight_read_by, load_model(folder / MODEL).graph) if weight and weight.scales]


def assert_portable_and_passes(folder):
    assert not any(kind(node).endswith("MatMulNBits") for node in load_model(folder / MODEL).graph)
    weights = quantised_weights(folder)
    assert weights
    for weight in weights:
        assert weight.zero_points is None
        assert weight.data.dtype.name == "INT4" or (weight.scales.const_value.numpy() > 0).all()
    assert run_json("compare", folder, "--backend", "cpu")["passed"]


@pytest.mark.parametrize(
    "model_type, dtype, weights",
    [pytest.param(*case, marks=() if case in USUAL else pytest.mark.exhaustive) for case in CASES],
)
def test_each_format_is_stored_in_standard_ops_and_stays_close(plain, text, tmp_path, model_type, dtype, weights):
    source = plain(model_type, dtype)
    before = contents(source)
    quantise(source, tmp_path, weights=weights, text=text)
    assert contents(source) == before
    assert_portable_and_passes(tmp_path)
    assert LARGEST_DISTANCE[weights] / 10 < distance(tmp_path, source) < LARGEST_DISTANCE[weights]

    table, *inner, head = quantised_weights(tmp_path)
    assert {weight.data.dtype.name for weight in (table, *inner)} == STORED_TYPES[weights]
    assert (head.data is table.data) == (model_type != "deepseek_v3")
    assert any(len(weight.shape) == 3 for weight in inner) == (model_type not in ("llama", "gpt2"))


def test_the_command_reports_the_loss_and_the_size_and_may_work_in_place(plain, text, tmp_path):
    folder = shutil.copytree(plain(), tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    result = run("quantise", folder, "-o", folder, "--weights", "int8", "--text", text, "--threads", 1)
    loss = read_manifest(folder).quantisation_loss["weights"]
    assert loss["bits_per_weight"] == 8.5
    assert "8.50 bits per weight" in result.stdout
    assert f"KL divergence {loss['kl_divergence']:.3g} nats" in result.stdout
    assert "Rounding weights" in result.stderr
    assert (folder / "notes.txt").read_text() == "mine"

    report = run_json("quantise", folder, "-o", tmp_path / "both", "--kv-cache", "int8", "--text", text)
    assert list(report["perplexity"]) == ["source", "kv_cache"]
    assert read_manifest(tmp_path / "both").weights == "int8"
    assert_portable_and_passes(tmp_path / "both")
    with pytest.raises(KvplugError, match="weights are quantised already"):
        quantise(folder, tmp_path / "again", weights="int4", text=text)


def test_the_matrix_that_does_the_most_harm_gets_8_bits(plain, text, tmp_path):
    source = shutil.copytree(plain().with_name("source"), tmp_path / "source")
    scale_weights(source, {"layers.1.self_attn.v_proj.weight": 30})
    export(source, folder := tmp_path / "out")
    quantise(folder, folder, weights="int4", bits=4.65, text=text)  # room for one matrix of keys or values
    _, *inner, _ = quantised_weights(tmp_path / "out")
    (wide,) = (weight for weight in inner if weight.data.dtype.name == "INT8")
    assert (wide.scales.const_value.numpy() > 1 / 127).all()


@pytest.mark.parametrize(
    "family",
    [
        "LFM2",
        *(
            pytest.param(family, marks=pytest.mark.exhaustive)
            for family in ("Qwen3-Next", "Mamba-2", "Falcon-H1", "Nemotron-H", "Gemma 4 E2B and E4B", "Gemma-3n")
        ),
    ],
)
def test_models_with_recurrent_layers_or_shared_caches(text, tmp_path, family):
    sizes = {} if family == "Mamba-2" else {"hidden_size": 96}
    export(save_family(tmp_path / "source", family, initializer_range=0.05, **sizes), plain := tmp_path / "plain")
    manifest = read_manifest(plain)
    layers = cut_into_layers(load_model(plain / MODEL), manifest.spec)
    assert len(layers) >= manifest.layers - 2 * (family == "Nemotron-H")  # of which two are only an MLP or experts
    assert all(layer.hidden for layer in layers)
    if not manifest.caches:
        with pytest.raises(KvplugError, match="has no KV cache"):
            quantise(plain, tmp_path / "out", kv_cache="int8", text=text)

    quantise(plain, tmp_path / "out", weights="int4", kv_cache="int8" if manifest.caches else None, text=text)
    assert_portable_and_passes(tmp_path / "out")
    assert "INT4" in {weight.data.dtype.name for weight in quantised_weights(tmp_path / "out")}
    assert read_manifest(tmp_path / "out").pools == manifest.pools
    assert 0 < distance(tmp_path / "out", plain) < LARGEST_DISTANCE["int4"]


def test_each_layer_passes_on_only_the_residual_stream(plain):
    layers = cut_into_layers(load_model(plain() / MODEL), read_manifest(plain()).spec)
    assert [sum(bool(matmul_weight(node)) for node in layer.nodes) for layer in layers] == [7, 7]
    assert [len(layer.hidden) for layer in layers] == [1, 1]


@pytest.mark.parametrize(
    "name, weights",
    [
        ("format1-int8", "int4"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in product(("format1", "format2", "format3"), ("int4", "int8"))
        ),
        pytest.param("format1-int8", "int8", marks=pytest.mark.exhaustive),
    ],
)
def test_a_folder_of_an_earlier_format_is_quantised(text, tmp_path, name, weights):
    source = shutil.copytree(STORED / name, tmp_path / "source")
    if not (source / TOKENIZER).exists():
        shutil.copy(STORED / "format1" / TOKENIZER, source)
    quantise(source, tmp_path / "out", weights=weights, text=text)
    assert_portable_and_passes(tmp_path / "out")
    assert distance(tmp_path / "out", source) < 2 * LARGEST_DISTANCE[weights]


def test_a_rewritten_folder_is_quantised(tmp_path):
    write_tokenizer(save(Decoder().model(), tmp_path / "theirs").parent)
    rewrite(tmp_path / "theirs" / MODEL, tmp_path / "plain", max_context=200)
    quantise(tmp_path / "plain", tmp_path / "out", weights="int4")
    assert_portable_and_passes(tmp_path / "out")
    assert 0 < distance(tmp_path / "out", tmp_path / "plain") < 0.3


@pytest.mark.parametrize("form", ["awq", pytest.param("gptq-ordered", marks=pytest.mark.exhaustive)])
def test_zero_points_are_removed_and_symmetric_matrices_kept(plain, text, tmp_path, form, recwarn):
    quantised_copy(plain().with_name("source"), tmp_path / "source", FORMATS[form])
    export(tmp_path / "source", tmp_path / "theirs")
    has_zero_points = any(weight.zero_points for weight in quantised_weights(tmp_path / "theirs"))
    quantise(tmp_path / "theirs", tmp_path / "out", weights="int4", text=text)
    assert_portable_and_passes(tmp_path / "out")
    assert distance(tmp_path / "out", tmp_path / "theirs") < 0.3
    assert any("14 matrices are quantised already" in str(each.message) for each in recwarn) != has_zero_points


def test_the_users_text_files_stay_theirs(plain, text, tmp_path):
    source = shutil.copytree(plain(), tmp_path / "source")
    (source / CHAT_TEMPLATE).write_text("{{ messages[0].content }}")
    (source / GENERATION_CONFIG).write_text('{"temperature": 0.25}')
    quantise(source, tmp_path / "out", weights="int8", text=text)
    report = run_json("compare", tmp_path / "out", "--backend", "cpu")
    assert f"{CHAT_TEMPLATE} was edited" in next(each["note"] for each in report["checks"] if each["name"] == "files")
    for name in (CHAT_TEMPLATE, GENERATION_CONFIG):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()


def edit(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def lowered(folder):
    lower(folder, folder.with_name("lowered"))
    shutil.rmtree(folder)
    folder.with_name("lowered").rename(folder)


def infinite_weight(folder):
    def fault(graph):
        embedding = next(filter(None, map(weight_read_by, graph))).data
        faults.change(embedding, lambda table: np.where(table == table.max(), np.inf, table))

    faults.planted(fault, shutil.copytree(folder, folder.with_name("whole")), folder)


@pytest.mark.parametrize(
    "damage, words",
    [
        (edit(WEIGHTS, lambda data: data[:-100]), "model.onnx.data"),
        (edit(WEIGHTS, lambda data: bytes(100) + data[100:]), "model.onnx.data has changed since it was written"),
        (edit(MODEL, lambda data: data[:1000]), "not a readable ONNX file"),
        (edit(MANIFEST, lambda data: data.replace(b'"llama"', b'"other"')), "kvplug.json has changed"),
        (lambda folder: (folder / MANIFEST).unlink(), "is not a model folder"),
        (lambda folder: (folder / TOKENIZER).unlink(), "has no tokenizer.json"),
        (lowered, "holds a lowered model"),
        (infinite_weight, "gives a logit of inf"),
    ],
    ids=["cut", "changed", "graph", "manifest", "no manifest", "no tokenizer", "lowered", "infinite"],
)
def test_a_bad_folder_is_one_plain_line_and_changes_nothing(plain, text, llama_copy, tmp_path, damage, words):
    damage(source := shutil.copytree(plain(), tmp_path / "source"))
    before = contents(tmp_path)
    result = run("quantise", source, "-o", llama_copy, "--weights", "int8", "--text", text)
    assert result.exit_code == 1
    assert words in result.stderr.splitlines()[-1]
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_folder_whole(plain, text, tmp_path, monkeypatch):
    def fill_the_disk(model, folder, progress):
        (folder / WEIGHTS).write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(plain(), tmp_path / "model")
    before = contents(tmp_path)
    monkeypatch.setattr("kvplug_export.quantisation.stages.save_in_folder", fill_the_disk)
    result = run("quantise", folder, "-o", folder, "--weights", "int8", "--text", text)
    assert result.exit_code == 1
    assert "No space left" in result.stderr.splitlines()[-1]
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "options, words",
    [
        ((), "nothing to quantise"),
        (("--weights", "int8", "--bits", 5), "bits is the size budget of int4 weights"),
        (("--weights", "int4", "--bits", 4), "4.5"),
        (("--weights", "int4", "--bits", "nan"), "4.5"),
    ],
)
def test_bad_options_are_refused_before_the_folder_is_read(tmp_path, options, words):
    assert words in run_json("quantise", tmp_path, "-o", tmp_path, *options, status=1)["error"]
