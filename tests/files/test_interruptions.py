"""A signal, a kill or a full disk leaves the earlier output whole."""

import os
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
from kvplug_export.io.atomic import staged_folder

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
    write(folder, "later")
    assert not list(folder.parent.rglob(".kvplug-*"))
    if not os.WIFSIGNALED(status):
        break
"""
STOPPED = """
import os, sys
import kvplug_export

stop = lambda stage: stage.startswith("Checking") and os.kill(os.getpid(), int(sys.argv[3]))
kvplug_export.rewrite(sys.argv[1], sys.argv[2], progress=stop)
"""
# Runs the command in argv[3:], and sends itself the signal argv[1] as it opens a file whose name ends in argv[2].
STOPPED_COMMAND = """
import signal, sys
from kvplug_cli.main import main

number, name = int(sys.argv.pop(1)), sys.argv.pop(1)

def stop(event, arguments):
    if event == "open" and str(arguments[0]).endswith(name) and "w" in str(arguments[1]):
        signal.raise_signal(number)

sys.addaudithook(stop)
main()
"""
# Runs a command with a file system of 64 KiB on the folder $0, and lists what is left there.
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=64k none "$0" && "$@"; ls -A "$0"'


@pytest.fixture(autouse=True)
def usual_hangup():
    """Under nohup SIGHUP is ignored, and child processes would inherit that."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_stops_a_rewrite_and_the_next_one_works(number, graph, earlier):
    before = contents(earlier)
    assert subprocess.run([sys.executable, "-c", STOPPED, graph, earlier, str(number)]).returncode == -number
    assert contents(earlier) == before
    assert len(list(earlier.parent.iterdir())) == (2 if number == signal.SIGKILL else 1)
    rewrite(graph, earlier)
    assert contents(earlier) != before
    assert list(earlier.parent.iterdir()) == [earlier]


def assert_sigterm_leaves_nothing(arguments, file, outputs):
    (temporary := outputs / "tmp").mkdir(exist_ok=True)
    before = contents(outputs)
    command = [sys.executable, "-c", STOPPED_COMMAND, f"{signal.SIGTERM:d}", file, *arguments]
    assert subprocess.run(command, env=os.environ | {"TMPDIR": str(temporary)}).returncode == -signal.SIGTERM
    assert contents(outputs) == before


def test_sigterm_stops_a_lowering(earlier):
    assert_sigterm_leaves_nothing(["lower", earlier, "-o", earlier.with_name("plain")], "model.onnx", earlier.parent)


@pytest.mark.parametrize("file", ["model.onnx", "model.engine"])
def test_sigterm_stops_a_build_and_its_temporary_folder_goes(file, with_tensorrt, earlier):
    arguments = ["build", earlier, "--no-plugins", "--max-tokens", "8"]
    assert_sigterm_leaves_nothing(arguments, file, earlier.parent)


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


@pytest.mark.parametrize(
    "name, cause",
    [
        ("export", "but the output's disk has 0 MiB free. Free some space, or write somewhere else."),
        ("lower", "No space left on device. Free some space on that disk, or write somewhere else."),
        ("quantise", "No space left on device. Free some space on that disk, or write somewhere else."),
    ],
)
def test_a_real_full_disk_gives_the_cause_and_the_remedy(name, cause, llama_source, llama, tmp_path):
    """NumPy writes weights that are in memory, and words a real ENOSPC in its own way."""
    (disk := tmp_path / "disk").mkdir()
    on_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK, disk]
    if subprocess.run([*on_disk, "echo"], capture_output=True).stdout != b"\n":
        pytest.skip("a tmpfs cannot be mounted here")
    arguments = {"export": [llama_source], "lower": [llama], "quantise": [llama, "--weights", "int8"]}[name]
    command = [*on_disk, sys.executable, "-m", "kvplug_cli", name, *arguments, "-o", disk / "model"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith(cause)
    assert result.stdout == ""


def test_a_full_disk_stops_a_build(tensorrt, earlier):
    assert_a_full_disk_is_named("build", earlier, earlier / "model.engine", earlier.parent)
