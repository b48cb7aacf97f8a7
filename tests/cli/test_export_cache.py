"""The exports that commands make on first use."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvplug.files import cache_folder
from kvplug_cli import models
from kvplug_cli.models import model_folder

STORED = Path(__file__).parents[1] / "stored"
USER = "import sys; from kvplug_cli.models import model_folder; print(model_folder(sys.argv[1]), flush=True); input()"


@pytest.fixture
def source(tmp_path, monkeypatch):
    def export(model, output):
        output.mkdir(parents=True, exist_ok=True)
        shutil.copy(STORED / "format3/kvplug.json", output)

    monkeypatch.setattr(models, "export_quietly", export)
    (folder := tmp_path / "source").mkdir()
    (folder / "config.json").touch()
    return folder


def write(file):
    file.parent.mkdir(exist_ok=True)
    with file.open("a") as content:
        content.write("more")


def cached():
    return set((cache_folder() / "models").iterdir())


def test_a_training_runs_own_files_cause_no_export(source):
    first = model_folder(str(source))
    for name in ("train.log", "README.md", "trainer_state.json", "training_args.bin", "optimizer.pt", "notes.txt"):
        write(source / name)
    write(source / "checkpoint-500/model.safetensors")
    assert model_folder(str(source)) == first


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "adapter_config.json",
        "hf_quant_config.json",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "added_tokens.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
    ],
)
def test_a_changed_model_is_exported_again_and_its_old_export_goes(source, name):
    first = model_folder(str(source))
    write(source / name)
    second = model_folder(str(source))
    assert second != first
    assert cached() == {second}


@pytest.mark.parametrize("name", ["chat_template.jinja", "notes.txt"])
def test_an_old_export_stays_if_the_user_edited_or_added_a_file(source, name):
    first = model_folder(str(source))
    write(first / name)
    write(source / "config.json")
    assert {first, model_folder(str(source))} == cached()


def test_other_models_keep_their_exports(source):
    others = {model_folder(str(shutil.copytree(source, source.with_name("other")))), model_folder("someone/model")}
    model_folder(str(source))
    write(source / "config.json")
    assert {model_folder(str(source)), *others} == cached()


def test_an_old_export_stays_for_as_long_as_a_process_uses_it(source):
    first = model_folder(str(source))
    with subprocess.Popen([sys.executable, "-c", USER, source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        assert user.stdout.readline().decode() == f"{first}\n"
        write(source / "config.json")
        second = model_folder(str(source))
        assert cached() == {first, second}
        user.kill()
    model_folder(str(source))
    assert cached() == {second}
