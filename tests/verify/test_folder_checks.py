"""Checksums, edited files, and what `compare` prints."""

import hashlib
import json
import os
import re
import shutil
import warnings
from pathlib import Path

import pytest

from kvplug.model.folder import CHAT_TEMPLATE, MANIFEST, MODEL, REFERENCE_LOGITS, TOKENIZER, WEIGHTS, read_manifest
from kvplug_export import export
from kvplug_export.io.atomic import staged_folder
from kvplug_export.verify.checks import check_files
from support import faults
from support.commands import run, run_json
from support.decoders import write_tokenizer

EDIT = "Be brief. {{ messages[0].content }}"


def test_the_manifest_has_the_sha_256_of_every_other_file(llama):
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in llama.iterdir()}
    del files[MANIFEST]
    assert read_manifest(llama).checksums == files


def zero_a_few_weights(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        file.write(bytes(4))


@pytest.mark.parametrize(
    "name, damage",
    [
        (TOKENIZER, write_tokenizer),
        (WEIGHTS, zero_a_few_weights),
        (TOKENIZER, lambda folder: (folder / TOKENIZER).unlink()),
        (CHAT_TEMPLATE, lambda folder: (folder / CHAT_TEMPLATE).unlink()),
    ],
    ids=["other tokenizer", "one weight", "no tokenizer", "no template"],
)
def test_a_changed_file_fails_by_name(llama_copy, name, damage):
    damage(llama_copy)
    result = run("compare", llama_copy, "--backend", "cpu")
    assert (result.exit_code, "FAILED on cpu" in result.stdout) == (1, True)
    assert result.stderr.splitlines()[-1].startswith(f"kvplug: {name} ")
    assert run_json("compare", llama_copy, "--backend", "cpu", status=1)["checks"][-1]["different"] == [name]


@pytest.mark.parametrize("name", [MODEL, WEIGHTS, TOKENIZER, REFERENCE_LOGITS])
def test_a_file_too_damaged_to_load_is_named_too(llama_copy, name):
    os.truncate(llama_copy / name, 100)
    assert run_json("compare", llama_copy, status=1)["error"].startswith(f"{name} has changed since it was written.")


def test_a_zeroed_row_of_the_head_shows_in_the_logits_too(llama, tmp_path):
    def fault(graph):
        head = [node for node in graph if node.op_type == "MatMul"][-1].inputs[1]
        faults.change(head, lambda weights: weights * [token != 250 for token in range(259)])

    assert run_json("compare", faults.planted(fault, llama, tmp_path), status=1)["checks"][3]["different"] == ["logits"]


def test_an_edited_template_is_reported_passes_and_survives_a_new_export(llama_source, llama_copy):
    (llama_copy / CHAT_TEMPLATE).write_text(EDIT)
    (llama_copy / "notes.txt").write_text("mine")
    assert f"{CHAT_TEMPLATE} was edited." in run("compare", llama_copy, "--backend", "cpu").stdout
    with pytest.warns(UserWarning, match="Your edit of .* is kept"):
        export(llama_source, llama_copy)
    assert (llama_copy / CHAT_TEMPLATE).read_text() == EDIT
    report = run_json("compare", llama_copy, "--backend", "cpu")
    assert (report["passed"], report["edited"]) == (True, [CHAT_TEMPLATE])


def export_again(llama, folder, template):
    """As if from a source with this template. Returns the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught, staged_folder(folder) as staged:
        shutil.copytree(llama, staged, dirs_exist_ok=True)
        (staged / CHAT_TEMPLATE).write_text(template) if template else (staged / CHAT_TEMPLATE).unlink()
        faults.reseal(staged)
    return [str(warning.message) for warning in caught]


def test_a_template_that_was_not_edited_is_replaced_without_a_word(llama, llama_copy):
    assert export_again(llama, llama_copy, "new") == []
    assert (llama_copy / CHAT_TEMPLATE).read_text() == "new"


@pytest.mark.parametrize("template", ["another model's", None])
def test_an_edit_of_another_models_template_is_set_aside_each_time(llama, llama_copy, template):
    for number in (1, 2):
        export_again(llama, llama_copy, f"template {number}")
        (llama_copy / CHAT_TEMPLATE).write_text(f"edit {number}")
        (notice,) = export_again(llama, llama_copy, template)
        assert notice.endswith(f"{CHAT_TEMPLATE}.{number}.bak.")
    kept = {path.name: path.read_text() for path in llama_copy.glob(f"{CHAT_TEMPLATE}*")}
    assert kept.pop(CHAT_TEMPLATE, None) == template
    assert kept == {f"{CHAT_TEMPLATE}.1.bak": "edit 1", f"{CHAT_TEMPLATE}.2.bak": "edit 2"}


def test_an_edit_in_a_folder_without_checksums_and_a_changed_tokenizer_are_set_aside(llama, llama_copy):
    original = (llama / CHAT_TEMPLATE).read_text()
    write_tokenizer(llama_copy)
    theirs = (llama_copy / TOKENIZER).read_bytes()
    export_again(llama, llama_copy, original)
    assert (llama_copy / f"{TOKENIZER}.1.bak").read_bytes() == theirs

    fields = json.loads((llama_copy / MANIFEST).read_text())
    del fields["checksums"]
    (llama_copy / MANIFEST).write_text(json.dumps(fields))
    (llama_copy / CHAT_TEMPLATE).write_text(EDIT)
    export_again(llama, llama_copy, original)
    assert (llama_copy / f"{CHAT_TEMPLATE}.1.bak").read_text() == EDIT


def test_a_tokenizer_that_may_have_been_edited_before_checksums_is_set_aside(llama, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/format1", tmp_path / "old")
    write_tokenizer(folder)
    theirs = (folder / TOKENIZER).read_bytes()
    export_again(llama, folder, "new")
    assert (folder / f"{TOKENIZER}.1.bak").read_bytes() == theirs


@pytest.mark.parametrize("change", [{"stop_tokens": []}, {"max_context": 10**6}], ids=str)
def test_a_changed_manifest_fails_and_is_set_aside_by_a_new_export(llama, llama_copy, change):
    edit = json.dumps(json.loads((llama / MANIFEST).read_text()) | change)
    (llama_copy / MANIFEST).write_text(edit)
    assert check_files(llama_copy, read_manifest(llama_copy))[0].different == [MANIFEST]
    export_again(llama, llama_copy, (llama / CHAT_TEMPLATE).read_text())
    assert (llama_copy / f"{MANIFEST}.1.bak").read_text() == edit


def test_a_manifest_that_an_editor_only_saved_is_unchanged(llama_copy):
    fields = json.loads((llama_copy / MANIFEST).read_text())
    (llama_copy / MANIFEST).write_text(json.dumps(fields, sort_keys=True, indent=8), encoding="utf-16", newline="\r\n")
    assert check_files(llama_copy, read_manifest(llama_copy))[0].result == "passed"


@pytest.mark.parametrize("content", [b"{% for x", bytes(100), b"", b"\xff\xfe"])
def test_a_template_that_no_longer_works_is_damage(llama_copy, content):
    (llama_copy / CHAT_TEMPLATE).write_bytes(content)
    assert check_files(llama_copy, read_manifest(llama_copy))[0].different == [CHAT_TEMPLATE]


def test_an_added_tokenizer_is_reported(llama_copy):
    (llama_copy / TOKENIZER).unlink()
    write_tokenizer(faults.reseal(llama_copy))
    check, edited = check_files(llama_copy, read_manifest(llama_copy))
    assert (check.note, edited) == (f"{TOKENIZER} was added.", [TOKENIZER])


def test_a_checksum_cannot_name_a_file_outside_the_folder(llama_copy):
    fields = json.loads((llama_copy / MANIFEST).read_text())
    (llama_copy / MANIFEST).write_text(json.dumps(fields | {"checksums": {"../other": "0"}}))
    assert "not in the folder" in run_json("compare", llama_copy, status=1)["error"]


def test_each_measure_is_shown_with_its_unit_and_limit(llama):
    table = run("compare", llama, "--backend", "cpu").stdout
    for line in (
        r"largest error +\S+ logits +<= 0.001 logits +ok",
        r"mean KL divergence +\S+ nats +<= 5e-07 nats +ok",
        r"top-1 agreement +100.0% +>= 97.4% +ok",
    ):
        assert re.search(line, table)
    checks = run_json("compare", llama, "--backend", "cpu")["checks"]
    assert [len(check["measures"]) for check in checks] == [5, 5, 5, 3, 1, 1]
    largest = checks[3]["measures"][0]
    assert largest == {
        "name": "largest error",
        "value": checks[3]["largest_error"],
        "limit": 1e-3,
        "unit": "logits",
        "output": "logits",
        "is_minimum": False,
        "holds": True,
    }


def test_a_tolerance_that_would_pass_anything_passes_nothing(llama):
    report = run_json("compare", llama, "--backend", "cpu", "--atol", 100, status=1)
    assert [check["result"] for check in report["checks"]] == ["not checked"] * 3 + ["passed"] * 3
