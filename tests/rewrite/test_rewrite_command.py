"""The command, its files, its self-check, and what takes its output."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import kvplug
from kvplug import KvplugError
from kvplug.model.folder import read_manifest
from kvplug_export import rewrite
from kvplug_export.rewriting import conversion, rewriter
from kvplug_export.rewriting.original import Original
from kvplug_export.verify.reference import Reference
from support.commands import run, run_json
from support.decoders import (
    CONTEXT,
    HEADS,
    INT32,
    MS,
    VOCAB,
    Decoder,
    save,
    source_logits,
    unchanged,
    windowed,
    write_tokenizer,
)

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def source(tmp_path):
    return save(Decoder(visible=windowed(8)).model(), tmp_path / "source", external=True)


def write_json(folder, **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


def greedy(file, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(source_logits(file, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_the_report_has_a_line_for_each_layer(source, tmp_path):
    lines = run("rewrite", source, "-o", tmp_path / "out").stdout.splitlines()
    assert lines[2].startswith("1 ")
    assert "MatMul, Softmax, MatMul" in lines[2]
    assert lines[2].endswith("4 heads over 2 of size 16, scale 0.2, window 8")
    assert lines[3] == f"The context is {CONTEXT} tokens."
    report = run_json("rewrite", source.parent, "-o", tmp_path / "out")
    assert [layer["window"] for layer in report["layers"]] == [8, 8]
    assert report["checked"] and report["largest_logit_error"] < 2e-5


def test_the_files_beside_it_give_text_stop_tokens_and_context(source, tmp_path):
    write_tokenizer(source.parent)
    write_json(
        source.parent,
        config={"model_type": "own", "max_position_embeddings": 48, "eos_token_id": 1},
        generation_config={"eos_token_id": [48, 49]},
        tokenizer_config={"bos_token": {"content": "w7"}, "chat_template": "{{ bos_token }} {{ messages[0].content }}"},
    )
    rewrite(source, tmp_path / "out")
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.model_type, manifest.max_context, manifest.stop_tokens) == ("own", 48, [48, 49, 1])
    (answer,) = kvplug.LLM(tmp_path / "out").generate("w3 w4", max_new_tokens=10, stop_tokens=[])
    assert answer.tokens == greedy(source, [7, 3, 4], 10)
    assert run("generate", tmp_path / "out", "w3 w4", "--max-new-tokens", 1).stdout.strip() == f"w{answer.tokens[0]}"


def test_genais_config_is_read_and_the_hubs_layout_too(tmp_path):
    file = save(Decoder().model(), tmp_path / "onnx")
    write_json(tmp_path, genai_config={"model": {"type": "own", "context_length": 32, "eos_token_id": 5}})
    rewrite(file, tmp_path / "out", check=False)
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.model_type, manifest.max_context, manifest.stop_tokens) == ("own", 32, [5])


def test_a_context_that_nothing_gives_is_said_to_be_assumed(tmp_path):
    file = save(Decoder(embed=unchanged).model(), tmp_path)
    assert "32768 tokens, since nothing" in run("rewrite", file, "-o", tmp_path / "out", "--no-check").stdout


@pytest.mark.parametrize("checked", [True, False])
def test_compare_and_lower_take_the_folder_and_no_check_is_recorded(checked, source, tmp_path):
    run_json("rewrite", source, "-o", tmp_path / "out", *([] if checked else ["--no-check"]))
    assert json.loads((tmp_path / "out/kvplug.json").read_text())["checked"] is checked
    result = run_json("compare", tmp_path / "out", "--backend", "cpu", status=0 if checked else 1)
    assert (result["result"], result["source_checked"]) == ("passed" if checked else "not checked", checked)
    assert run_json("compare", tmp_path / "out", "--backend", "cpu", "--reference", tmp_path / "out")["passed"]
    assert run_json("lower", tmp_path / "out", "-o", tmp_path / "plain")["nodes_lowered"] == 4
    for folder in ("out", "plain"):
        with pytest.raises(KvplugError, match="already a kvplug model"):
            rewrite(tmp_path / folder, tmp_path / "again")


def test_the_result_can_be_quantised(source, tmp_path):
    options = ("-o", tmp_path / "out", "--kv-cache", "int8", "--weights", "int8", "--text", tmp_path / "text")
    (tmp_path / "text").write_text(" ".join(f"w{index * index % VOCAB}" for index in range(200)))
    assert "no tokenizer.json" in run_json("rewrite", source, *options, status=1)["error"]
    write_tokenizer(source.parent)
    figures = run_json("rewrite", source, *options)["perplexity"]
    assert figures["unquantised"] != figures["weights"] != figures["kv_cache"]
    assert figures["kv_cache"] == pytest.approx(figures["unquantised"], rel=0.02)
    assert run_json("compare", tmp_path / "out", "--backend", "cpu")["passed"]


def test_an_engine_is_built_from_the_folder(tensorrt, source, tmp_path):
    rewrite(source, tmp_path / "out", check=False)
    run_json("build", tmp_path / "out", "--max-batch", 2, "--max-tokens", 16, "--max-context", 32)
    (answer,) = kvplug.LLM(tmp_path / "out", backend="trt").generate([list(range(12))], max_new_tokens=3)
    assert answer.tokens == greedy(source, range(12), 3)


def test_it_needs_neither_torch_nor_transformers(source, tmp_path):
    script = "import sys; sys.modules.update(torch=None, transformers=None); from kvplug_cli.main import main; main()"
    subprocess.run([sys.executable, "-c", script, "rewrite", source, "-o", tmp_path / "out"], check=True)
    assert read_manifest(tmp_path / "out").checked


def misread(monkeypatch, op, **changes):
    read = conversion.READERS[op]

    def wrongly(*arguments):
        layer = read(*arguments)
        return layer and replace(layer, report=replace(layer.report, **changes))

    monkeypatch.setitem(conversion.READERS, op, wrongly)


def test_the_check_passes_a_long_window_and_a_failed_one_leaves_the_output_alone(tmp_path, monkeypatch):
    file = save(Decoder(embed=unchanged, visible=windowed(4096), layers=1).model(), tmp_path)
    assert rewrite(file, tmp_path / "out").layers[0].window == 4096
    assert len(Reference.read(tmp_path / "out/reference_logits.npz").passages[0].tokens) > 4096
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    misread(monkeypatch, "MatMul", window=4090)
    with pytest.raises(KvplugError, match="logits differ"):
        rewrite(file, tmp_path / "out")
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_the_noise_of_a_float16_graph_excuses_no_wrong_scale(tmp_path, monkeypatch):
    misread(monkeypatch, "MatMul", scale=0.21)
    with pytest.raises(KvplugError, match="logits differ"):
        rewrite(save(Decoder(dtype=np.float16).model(), tmp_path), tmp_path / "out")


def test_the_noise_of_a_float16_graph_excuses_no_fault_at_a_few_positions(tmp_path, monkeypatch):
    """Only the last two positions of the context can tell this window from the source's."""
    file = save(Decoder(dtype=np.float16, visible=windowed(CONTEXT - 1), layers=1).model(), tmp_path)
    misread(monkeypatch, "MatMul", window=CONTEXT - 2)
    with pytest.raises(KvplugError, match="logits differ"):
        rewrite(file, tmp_path / "out")


@pytest.mark.parametrize("moved, passes", [(5, True), (1, False), (0, False)])
def test_an_unstable_position_may_be_off_by_twice_its_own_noise_and_no_more(moved, passes, tmp_path, monkeypatch):
    rows = Original.rows

    def tipping(self, file, passages, disturbance=0):
        for row in rows(self, file, passages, disturbance):
            if row[:2] == (0, 30):
                row.logits[row.logits.argmin()] -= 5 - (moved if disturbance else 0)
            yield row

    monkeypatch.setattr(Original, "rows", tipping)
    file = save(Decoder(dtype=np.float16, layers=1).model(), tmp_path)
    report = run_json("rewrite", file, "-o", tmp_path / "out", status=0 if passes else 1)
    if passes:
        assert (report["unstable_positions"], round(report["largest_logit_error"])) == (1, 5)
    else:
        assert re.search(r"differ from the source's: largest error [45]", report["error"])


def test_a_failed_check_names_the_wider_window_of_an_old_runtime(tmp_path, monkeypatch):
    def attention(g, hidden):
        lengths = [g("Cast", value, to=INT32) for value in (g("Reshape", g("Sub", g.total, 1), [1]), g.total)]
        options = {"num_heads": HEADS, "kv_num_heads": 2, "local_window_size": 5}
        return g.fused(MS + "GroupQueryAttention", g.project(hidden, HEADS + 4), "", "", after=lengths, **options)

    misread(monkeypatch, MS + "GroupQueryAttention", window=4)
    monkeypatch.setattr(rewriter.runtime(), "__version__", "1.22.0")
    with pytest.raises(KvplugError, match=r"1\.22\.0 may be the cause.* one key more"):
        rewrite(save(Decoder(attention=attention).model(), tmp_path), tmp_path / "out")


def test_even_attributes_may_be_external(tmp_path):
    def between(g, hidden):
        one = onnx.numpy_helper.from_array(np.ones(1, np.float32), next(g.names))
        return g("Add", hidden, g("ConstantOfShape", g("Shape", hidden), value=one))

    model, file = Decoder(between=between).model(), tmp_path / "model.onnx"
    onnx.save(model, file, save_as_external_data=True, location="weights", size_threshold=0, convert_attribute=True)
    rewrite(file, tmp_path / "out", check=False)
    (answer,) = kvplug.LLM(tmp_path / "out").generate([[3, 4]], max_new_tokens=3)
    assert answer.tokens == greedy(save(Decoder(between=between).model(), tmp_path / "plain"), [3, 4], 3)


def relocate(file, location):
    model = onnx.load(file, load_external_data=False)
    for entry in (entry for weight in model.graph.initializer for entry in weight.external_data):
        if entry.key == "location":
            entry.value = str(location)
    file.write_bytes(model.SerializeToString())


def move_out(file):
    return file.with_name("weights").rename(file.parent.parent / "elsewhere")


DAMAGE = {
    "no file": (lambda file: file.unlink(), "There is no ONNX file"),
    "empty": (lambda file: file.write_bytes(b""), "not an ONNX model"),
    "truncated": (lambda file: os.truncate(file, file.stat().st_size // 2), "not a readable ONNX file"),
    "pointer": (lambda file: file.write_text(POINTER), "model.onnx is a Git LFS pointer"),
    "no weights": (lambda file: file.with_name("weights").unlink(), "weights, is missing"),
    "short weights": (lambda file: os.truncate(file.with_name("weights"), 5000), "weights, is cut short"),
    "weights pointer": (lambda file: file.with_name("weights").write_text(POINTER), "weights is a Git LFS pointer"),
    "weights above": (lambda file: relocate(file, f"../{move_out(file).name}"), "outside its folder"),
    "weights by full path": (lambda file: relocate(file, move_out(file)), "outside its folder"),
    "weights by link": (lambda file: file.with_name("weights").symlink_to(move_out(file)), "outside its folder"),
    "hard link": (lambda file: file.with_name("weights").hardlink_to(move_out(file)), "hard link"),
    "config": (lambda file: file.with_name("config.json").write_text("{"), "config.json cannot be read"),
    "tokenizer": (lambda file: file.with_name("tokenizer.json").write_text(POINTER), "tokenizer.json is a Git LFS"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_bad_files_get_a_clear_error(case, source, tmp_path):
    damage, message = DAMAGE[case]
    damage(source)
    assert message in run_json("rewrite", source, "-o", tmp_path / "out", status=1)["error"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("output", ["source/model.onnx", "source", "."])
def test_the_output_cannot_be_the_input(output, source, tmp_path):
    with pytest.raises(KvplugError, match="would overwrite the model"):
        rewrite(source, tmp_path / output)


def test_a_snapshot_in_the_hugging_face_cache_is_a_normal_input(source, tmp_path):
    repository = tmp_path / "hub/models--someone--model"
    snapshot = repository / "snapshots/abc"
    (snapshot / "onnx").mkdir(parents=True)
    write_tokenizer(source.parent)
    blobs = source.parent.rename(repository / "blobs")
    for index, name in enumerate(("onnx/model.onnx", "onnx/weights", "tokenizer.json")):
        link = snapshot / name
        link.symlink_to(os.path.relpath((blobs / link.name).rename(blobs / str(index)), link.parent))
    assert rewrite(snapshot / "onnx/model.onnx", tmp_path / "out").largest_logit_error < 2e-5
    assert not (tmp_path / "out/tokenizer.json").is_symlink()
    assert (tmp_path / "out/tokenizer.json").is_file()
