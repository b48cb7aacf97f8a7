"""Ctrl-C, a kill or a full disk leaves the earlier output whole."""

import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from kvplug_export import export, rewrite
from support.commands import run_json
from support.decoders import Decoder, save
from support.models import contents

# Dies just before the n-th thing that Python audits, which includes every call on the file system, for each n in turn.
KILLED_EVERYWHERE = """
import itertools, os, signal, sys
from pathlib import Path
from kvplug.files import staged_file
from kvplug_export.atomic import staged_folder

def write(folder, text):
    with staged_folder(folder) as staged:
        for name in ("model.onnx", "kvplug.json"):
            (staged / name).write_text(text)
    with staged_file(folder / "model.engine") as staged:
        staged.write_text(text)

for last in itertools.count():
    write(folder := Path(sys.argv[1], str(last), "model"), "old")
    if os.fork() == 0:
        events = itertools.count()
        sys.addaudithook(lambda *_: next(events) == last and os.kill(os.getpid(), signal.SIGKILL))
        write(folder, "new")
        os._exit(0)
    status = os.wait()[1]
    print(*((folder / name).read_text() for name in ("model.onnx", "kvplug.json", "model.engine")))
    if not os.WIFSIGNALED(status):
        break
"""
STOPPED = """
import os, sys
import kvplug_export

stop = lambda stage: stage.startswith("Checking") and os.kill(os.getpid(), int(sys.argv[3]))
kvplug_export.rewrite(sys.argv[1], sys.argv[2], progress=stop)
"""


@contextmanager
def disk_with_room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def graph(tmp_path):
    return save(Decoder().model(), tmp_path / "source", external=True)


@pytest.fixture
def earlier(llama, tmp_path):
    """An output, alone in its parent."""
    folder = shutil.copytree(llama, tmp_path / "outputs/model")
    (folder / "model.engine").write_text("earlier")
    return folder


def test_a_kill_at_any_moment_leaves_the_old_output_or_the_new(tmp_path):
    states = subprocess.check_output([sys.executable, "-c", KILLED_EVERYWHERE, tmp_path], text=True).splitlines()
    assert list(dict.fromkeys(states)) == ["old old old", "new new old", "new new new"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_stops_a_rewrite_and_the_next_one_works(number, graph, earlier):
    before = contents(earlier)
    assert subprocess.run([sys.executable, "-c", STOPPED, graph, earlier, str(number)]).returncode == -number
    assert contents(earlier) == before
    assert number == signal.SIGKILL or list(earlier.parent.iterdir()) == [earlier]
    rewrite(graph, earlier)
    assert contents(earlier) != before


def test_ctrl_c_stops_an_export(llama_source, earlier):
    before = contents(earlier.parent)
    with pytest.raises(KeyboardInterrupt):
        export(llama_source, earlier, progress=lambda stage: "Tracing" in stage and signal.raise_signal(signal.SIGINT))
    assert contents(earlier.parent) == before


def assert_a_full_disk_is_named(command, source, output, outputs):
    before = contents(outputs)
    with disk_with_room_for(30_000):
        error = run_json(command, source, "-o", output, status=1)["error"]
    assert error == f"Cannot write {output}: File too large"
    assert contents(outputs) == before


def test_a_full_disk_stops_an_export_a_rewrite_and_a_lowering(llama_source, graph, earlier):
    assert_a_full_disk_is_named("export", llama_source, earlier, earlier.parent)
    assert_a_full_disk_is_named("rewrite", graph, earlier, earlier.parent)
    assert_a_full_disk_is_named("lower", earlier, earlier / "plain.onnx", earlier.parent)


def test_a_full_disk_stops_a_build(tensorrt, earlier):
    assert_a_full_disk_is_named("build", earlier, earlier / "model.engine", earlier.parent)
