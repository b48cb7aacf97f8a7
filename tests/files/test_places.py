"""Models where users keep them: under odd names, in read-only folders, and behind the links of the hub's cache."""

import ctypes
import hashlib
import os
import shutil
import socket
from pathlib import Path

import huggingface_hub
import pytest

import kvplug
from support.commands import run_json
from support.decoders import Decoder, save
from support.models import contents

ODD = "my modèle 模型 [v1] 100% #2"
EXPERTS = Path(__file__).parent.parent / "stored/format2"  # which a session rewrites as it loads
CAPABILITY_VERSION, MAY_WRITE_ANYWHERE = 0x20080522, 1 << 1


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the network was used"))


@pytest.fixture
def read_only():
    """Makes a folder read-only, for root too."""
    libc, header, held = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, held) == 0
    locked = []

    def lock(folder):
        locked.extend([folder, *folder.rglob("*")])
        for path in locked:
            path.chmod(0o555)
        assert libc.capset(header, (ctypes.c_uint32 * 6)(held[0] & ~MAY_WRITE_ANYWHERE, *held[1:])) == 0
        with pytest.raises(PermissionError):
            (folder / "new").touch()
        return folder

    yield lock
    libc.capset(header, held)
    for path in locked:
        path.chmod(0o755)


def into_hub_cache(folder, cache):
    """As the model `some/model`. Returns its snapshot."""
    repository, commit = cache / "models--some--model", "a" * 40
    snapshot = repository / "snapshots" / commit
    for path in (snapshot, repository / "blobs", repository / "refs"):
        path.mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for file in folder.iterdir():
        blob = shutil.copy(file, repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
    return snapshot


def tokens(folder, **options):
    return kvplug.LLM(folder, **options).generate([[5, 6, 7]], max_new_tokens=4, stop_tokens=[])[0].tokens


def test_a_hub_model_is_exported_offline_from_a_read_only_cache(llama_source, llama, tmp_path, read_only, monkeypatch):
    into_hub_cache(llama_source, cache := tmp_path / ODD)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(read_only(cache)))
    run_json("export", "some/model", "-o", output := tmp_path / f"{ODD} exported")
    assert tokens(output) == tokens(llama)
    assert "hub" in run_json("export", "some/other", "-o", output, status=1)["error"]


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("has_experts", [False, True])
def test_a_read_only_model_folder_runs_compares_and_lowers(has_experts, linked, llama, tmp_path, read_only):
    original = EXPERTS if has_experts else llama
    folder = (into_hub_cache if linked else shutil.copytree)(original, tmp_path / ODD)
    read_only(tmp_path / ODD)
    assert tokens(folder) == tokens(original)
    assert run_json("compare", folder, "--backend", "cpu")["passed"]
    run_json("lower", folder, "-o", tmp_path / f"{ODD} lowered")
    assert tokens(tmp_path / f"{ODD} lowered") == tokens(original)


def test_a_read_only_graph_is_rewritten_and_a_read_only_output_is_named(tmp_path, read_only):
    source = save(Decoder().model(), tmp_path / ODD, external=True)
    before = contents(read_only(source.parent))
    assert run_json("rewrite", source, "-o", tmp_path / f"{ODD} out")["checked"]
    error = run_json("rewrite", source, "-o", source.parent / "out", status=1)["error"]
    assert error == f"Cannot write {source.parent / 'out'}: Permission denied"
    assert contents(source.parent) == before


def test_an_engine_of_a_read_only_snapshot_is_built_elsewhere(tensorrt, llama, tmp_path, read_only):
    snapshot = into_hub_cache(llama, tmp_path / ODD)
    read_only(tmp_path / ODD)
    assert "Permission denied" in run_json("build", snapshot, status=1)["error"]
    assert run_json("build", snapshot, "-o", tmp_path / f"{ODD}.engine")["bytes"] > 0
