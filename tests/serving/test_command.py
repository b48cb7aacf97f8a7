"""What `kvplug serve` settles before it starts Ray."""

import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvplug import KvplugError
from kvplug.model.folder import read_manifest
from kvplug_serve import server, settings
from kvplug_serve.ray import confinement
from support.commands import run_json


@pytest.fixture(autouse=True)
def started(monkeypatch):
    started = []
    monkeypatch.setattr(server, "run", lambda chosen, _, on_ready: (started.append(chosen), on_ready()))
    return started


@pytest.mark.parametrize(("replicas", "threads"), [(1, 8), (3, 2), (9, 1)])
def test_replicas_share_the_cores_and_half_of_memory(endless, started, monkeypatch, replicas, threads):
    monkeypatch.setattr(server, "core_count", lambda: 16)
    monkeypatch.setattr(server.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(settings, "physical_bytes", lambda: 18_000 * read_manifest(endless).spec.bytes_per_token)
    assert run_json("serve", endless, "--port", 0, "--replicas", replicas)["base_url"].startswith("http://127.0.0.1:")
    (chosen,) = started
    assert (chosen.threads, chosen.gpus, chosen.cache_size(replicas)) == (threads, 0, 9000 // replicas)


def test_a_gpu_replica_takes_a_gpu_and_sizes_its_own_cache(endless, started):
    run_json("serve", endless, "--port", 0, "--backend", "cuda")
    assert [(chosen.threads, chosen.gpus, chosen.cache_size(1)) for chosen in started] == [(None, 1, None)]


def test_an_answer_without_a_limit_leaves_room_in_a_small_cache(endless):
    chosen = settings.Settings(str(endless), "m", threads=1)
    assert [chosen.default_max_tokens(cache) for cache in (None, 1_000_000, 100)] == [1_000_000, 1_000_000, 50]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cache-tokens", 10**15, "--replicas", 2], "for each of 2 replicas"),
        (["--backend", "cuda", "--threads", 2], "threads applies to the cpu"),
        (["--threads", 0], "threads is 0"),
        (["--draft", "./nowhere"], "does not exist"),
        (["--draft-tokens", 1000], "draft_tokens is 1000"),
    ],
)
def test_bad_options_are_refused(endless, options, cause):
    assert cause in run_json("serve", endless, "--port", 0, *options, status=1)["error"]


def test_a_bad_model_is_refused(tmp_path):
    (tmp_path / "kvplug.json").write_text("{}")
    assert "is damaged" in run_json("serve", tmp_path, "--port", 0, status=1)["error"]


def test_a_busy_port_is_refused(endless):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in run_json("serve", endless, "--port", busy.getsockname()[1], status=1)["error"]


def test_without_the_extra_it_is_named(endless, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "'serve' extra" in run_json("serve", endless, status=1)["error"]


def test_only_the_ray_that_the_extra_pins_is_started(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"ray[serve]=={confinement.RAY_VERSION}" in project["optional-dependencies"]["serve"]
    monkeypatch.setattr(confinement.os, "environ", {})
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.50.0"))
    with pytest.raises(KvplugError, match=r"Ray is 2\.50\.0"), confinement.confined():
        pass


def test_the_command_line_loads_without_the_extra():
    code = "import sys, kvplug_cli.main; sys.exit(bool({'ray', 'uvicorn', 'starlette', 'psutil'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
