"""What `kvplug serve` settles before it loads the model."""

import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvplug import KvplugError
from kvplug.model.folder import read_manifest
from kvplug_serve import connections, server, settings
from kvplug_serve.ray import confinement
from support.commands import run_json

LOOPBACK = ("127.0.0.1", 0)


@pytest.fixture(autouse=True)
def started(monkeypatch):
    started = []
    monkeypatch.setattr(server, "run", lambda chosen, listener, key, on_ready: (started.append(chosen), on_ready()))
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
        (["--stall-seconds", 0], "stall_seconds is 0"),
        (["--api-key", ""], "API key must be"),
    ],
)
def test_bad_options_are_refused(endless, options, cause):
    assert cause in run_json("serve", endless, "--port", 0, *options, status=1)["error"]


@pytest.fixture
def bound(monkeypatch):
    """The addresses that the command asks to bind. Loopback is bound in their place."""
    asked = []
    create_server = socket.create_server
    monkeypatch.delenv(settings.API_KEY_VARIABLE, raising=False)
    monkeypatch.setattr(
        connections.socket, "create_server", lambda address, family: asked.append(address[0]) or create_server(LOOPBACK)
    )
    return asked


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "::"])
def test_listening_beyond_loopback_without_a_key_is_refused(endless, bound, host):
    assert "--allow-unauthenticated" in run_json("serve", endless, "--port", 0, "--host", host, status=1)["error"]
    assert not bound


def test_a_key_or_the_flag_allows_it_and_no_child_inherits_the_key(endless, bound, monkeypatch):
    keys = []
    monkeypatch.setattr(server, "run", lambda chosen, listener, key, on_ready: (keys.append(key), on_ready()))
    command = ["serve", endless, "--port", 0, "--host", "0.0.0.0"]
    run_json(*command, "--allow-unauthenticated")
    for flags in ([], ["--api-key", "given"]):
        monkeypatch.setenv(settings.API_KEY_VARIABLE, "inherited")
        run_json(*command, *flags)
        assert settings.API_KEY_VARIABLE not in os.environ
    assert (keys, bound) == ([None, "inherited", "given"], ["0.0.0.0"] * 3)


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
    code = "import sys, kvplug_cli.main; sys.exit(bool({'ray', 'uvicorn', 'fastapi', 'psutil'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
