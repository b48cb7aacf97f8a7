"""Which scratch folders a later run removes, and which signal handlers a run leaves alone."""

import errno
import fcntl
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from kvplug import scratch
from kvplug.files import staged_file, staging
from kvplug.scratch import remove_abandoned, scratch_folder
from support.models import contents

ABANDONED = ".kvplug-" + "0123456789abcdef" * 2
WRITER = """
import signal, sys
from pathlib import Path
from kvplug.files import staged_file

for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
{before}
with staged_file(Path(sys.argv[1], "file")) as staged:
    staged.write_text("whole")
    {during}
"""


def writer(folder, before="", during=""):
    return [sys.executable, "-c", WRITER.format(before=before, during=during), folder]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_another_process_keeps_its_folder_until_it_is_killed(tmp_path):
    command = writer(tmp_path, during="print(flush=True); input()")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        remove_abandoned(tmp_path)
        assert [path.read_text() for path in tmp_path.glob("*/file")] == ["whole"]
        process.kill()
    with staged_file(tmp_path / "other") as staged:
        staged.touch()
    assert names(tmp_path) == ["other"]


def test_this_process_keeps_its_own_folders(tmp_path):
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert names(tmp_path) == sorted([first.name, second.name])
    assert names(tmp_path) == []


def test_what_a_killed_build_left_inside_the_output_goes_too(tmp_path):
    (tmp_path / "model" / ABANDONED).mkdir(parents=True)
    with staging(tmp_path / "model"):
        assert names(tmp_path / "model") == []


def test_nothing_of_the_users_is_removed(tmp_path):
    for name in (".kvplug-notes", ".kvplug-abcd1234", ABANDONED + "-copy", "linked"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    (tmp_path / ABANDONED).symlink_to("linked")
    (tmp_path / ABANDONED.replace("0", "1")).write_text("a file")
    before = contents(tmp_path)
    remove_abandoned(tmp_path)
    assert contents(tmp_path) == before


def test_an_output_that_had_stepped_aside_is_not_removed(tmp_path):
    for name in ("model", "model.old"):
        (tmp_path / ABANDONED / name).mkdir(parents=True)
    remove_abandoned(tmp_path)
    assert names(tmp_path / ABANDONED) == ["model", "model.old"]


def test_a_folder_that_is_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    def late_flock(file, operation):
        monkeypatch.undo()
        remove_abandoned(tmp_path)
        assert names(tmp_path) == []
        fcntl.flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", late_flock)
    with scratch_folder(tmp_path) as folder:
        assert names(folder) == [scratch.LOCK]


def test_a_file_system_without_locks_is_written_and_not_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path):
        assert first.is_dir()
    assert names(tmp_path) == []


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"], ids=["nohup", "a handler"])
def test_a_programs_own_handling_is_kept(handler, tmp_path):
    before = f"signal.signal(signal.SIGHUP, {handler})"
    subprocess.run(writer(tmp_path, before, "signal.raise_signal(signal.SIGHUP)"), check=True)
    assert names(tmp_path) == ["file"]


@pytest.mark.parametrize("during", ["pass", "signal.raise_signal(signal.SIGTERM)"], ids=["first", "second"])
def test_a_signal_does_not_cut_the_clean_up_short(during, tmp_path):
    before = (
        "import shutil; remove = shutil.rmtree\n"
        "shutil.rmtree = lambda *given, **named: (signal.raise_signal(signal.SIGTERM), remove(*given, **named))"
    )
    assert subprocess.run(writer(tmp_path, before, during)).returncode == -signal.SIGTERM
    assert names(tmp_path) == (["file"] if during == "pass" else [])


def test_handlers_are_put_back_and_any_thread_may_write(tmp_path):
    def write():
        with staged_file(tmp_path / "file") as staged:
            staged.touch()

    before = [signal.getsignal(number) for number in signal.Signals]
    write()
    with ThreadPoolExecutor() as pool:
        pool.submit(write).result()
    assert [signal.getsignal(number) for number in signal.Signals] == before
