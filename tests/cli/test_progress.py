"""Progress in a pipe or a file."""

import io
import sys
from contextlib import redirect_stderr
from unittest.mock import Mock

from kvplug_cli import output
from kvplug_cli.output import showing_progress
from support.commands import run
from support.decoders import Decoder, save


def test_each_stage_is_a_line_of_standard_error(tmp_path):
    result = run("rewrite", save(Decoder().model(), tmp_path / "source"), "-o", tmp_path / "out")
    assert result.stderr.startswith("Reading the model\nRewriting its attention\n")
    assert "Writing the model\n" in result.stderr
    assert "Reading the model" not in result.stdout


def test_a_failure_ends_in_one_plain_line(tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    *stages, last = run("lower", tmp_path, "-o", tmp_path / "out").stderr.splitlines()
    assert stages == ["Lowering"]
    assert last.startswith("kvplug: ")


def test_loading_a_model_adds_no_line(llama):
    (line,) = run("generate", llama, "Hi", "-n", 2).stderr.splitlines()
    assert line.startswith("[first token")


def test_a_stage_that_counts_is_one_line(capsys):
    with showing_progress() as progress:
        for stage in ("Timing tactics", "Timing tactics: 1 of 2", "Timing tactics: 2 of 2", "Timing tactics", "Saving"):
            progress(stage)
    assert capsys.readouterr().err == "Timing tactics\nSaving\n"


def test_a_long_stage_gives_its_count_every_few_seconds(capsys, monkeypatch):
    monkeypatch.setattr(output, "time", clock := Mock())
    clock.monotonic.return_value = 0
    with showing_progress() as progress:
        progress("Running")
        for layer in range(1, 8):
            clock.monotonic.return_value = 2 * layer
            progress(f"Running: step 1 of 2, layer {layer} of 7")
    assert (
        capsys.readouterr().err == "Running\nRunning: step 1 of 2, layer 3 of 7\nRunning: step 1 of 2, layer 6 of 7\n"
    )


def test_a_stage_shows_while_the_libraries_are_silenced(capsys):
    with showing_progress() as progress, redirect_stderr(io.StringIO()):
        progress("Tracing it to ONNX")
    assert capsys.readouterr().err == "Tracing it to ONNX\n"


def test_the_work_goes_on_when_the_reader_has_gone(monkeypatch):
    monkeypatch.setattr(sys, "stderr", closed := io.StringIO())
    closed.write = Mock(side_effect=BrokenPipeError)
    with showing_progress() as progress:
        progress("Loading")
        progress("Saving")
    assert [call.args[0] for call in closed.write.call_args_list] == ["Loading", "Saving"]
