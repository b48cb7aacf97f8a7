"""The cache of compiled kernels, and hosts without a compiler."""

import json

import pytest

from kvplug import KvplugError
from kvplug.cuda import compiler, cubins
from kvplug.cuda.driver import device_facts
from kvplug.cuda.plan import Kernel
from kvplug.dtypes import FLOAT16, FLOAT32
from kvplug.testing.inputs import merge_inputs
from support.commands import run
from support.device import ROOT, finished, python

KERNEL = Kernel.of("merge_attention.cu", 90, activation=FLOAT16)
in_a_new_process = cubins.cubin.__wrapped__  # without the cache in memory

RUN_CASES = """
import sys
from kvplug.testing.backends import OnGpu
from kvplug.testing.cases import CASES
for name in sys.argv[1:]:
    CASES[name](OnGpu())
"""


@pytest.fixture
def compiled(monkeypatch):
    kernels = []
    monkeypatch.setattr(cubins, "compile_kernel", lambda k: kernels.append(k) or compiler.compile_kernel(k))
    return kernels


def precompile(*arguments):
    return json.loads(run("precompile", *arguments, "--json").stdout)


def test_a_variant_is_compiled_once(compiled):
    assert in_a_new_process(KERNEL) == in_a_new_process(KERNEL)
    assert compiled == [KERNEL]


def test_the_variant_the_sources_and_the_compiler_are_all_in_the_key(compiled, monkeypatch):
    in_a_new_process(KERNEL)
    in_a_new_process(Kernel.of("merge_attention.cu", 80, activation=FLOAT16))
    in_a_new_process(Kernel.of("merge_attention.cu", 90, activation=FLOAT32))
    monkeypatch.setitem(compiler.sources(), "vector.cuh", compiler.sources()["vector.cuh"] + b"\n")
    in_a_new_process(KERNEL)
    monkeypatch.setattr(cubins, "compiler_version", lambda: "99.0")
    in_a_new_process(KERNEL)
    assert len(compiled) == len(list(cubins.kernel_folder().iterdir())) == 5


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:]]
)
def test_a_damaged_file_is_replaced(damage):
    path = cubins.precompile_kernel(KERNEL)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert whole.endswith(in_a_new_process(KERNEL))
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(UserWarning, match="Kernels cannot be kept in"):
        assert in_a_new_process(KERNEL).startswith(b"\x7fELF")
    with pytest.raises(KvplugError, match="Cannot write"):
        cubins.precompile_kernel(KERNEL)


MERGE_IN_THREADS = """
from concurrent.futures import ThreadPoolExecutor
from kvplug.testing.backends import OnGpu
from kvplug.testing.inputs import merge_inputs
for output, lse in ThreadPoolExecutor(2).map(OnGpu(), ["MergeAttention"] * 2, [merge_inputs()] * 2):
    print(output.tobytes().hex(), lse.tobytes().hex())
"""


def test_processes_that_race_for_the_cache_or_find_it_filled_get_the_same_bits(cuda, tmp_path, monkeypatch):
    output, lse = cuda("MergeAttention", merge_inputs())
    expected = f"{output.tobytes().hex()} {lse.tobytes().hex()}\n" * 2, ""
    monkeypatch.setenv("KVPLUG_CACHE", str(tmp_path))
    processes = [python(MERGE_IN_THREADS) for _ in range(3)]
    assert [*map(finished, processes)] == [expected] * 3
    assert len([*cubins.kernel_folder().iterdir()]) == 1
    assert finished(python(MERGE_IN_THREADS, without=("cuda.bindings.nvrtc",))) == expected


def test_a_host_without_nvrtc_runs_what_was_precompiled(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPLUG_CACHE", str(tmp_path))
    assert (
        len(precompile("--head-size", 64, "--dtype", "float32", "--arch", device_facts(0).architecture)["files"]) == 6
    )
    cases = ["XQAAttention: mixed step, float32", "ReshapeAndCache: aligned, float32"]
    finished(python(RUN_CASES, *cases, without=("cuda.bindings.nvrtc",)))

    _, error = finished(python(RUN_CASES, "XQAAttention: decode, float16", without=("cuda.bindings.nvrtc",)), status=1)
    for words in ("NVRTC could not be loaded", "'cuda' extra", "kvplug precompile", str(tmp_path), "key_size=64"):
        assert words in error


def test_precompiling_for_a_model(llama):
    files = precompile(llama, "--arch", "sm_80", "--arch", "9.0")["files"]
    names = ("merge_attention", "plain_attention", "prepare_layer", "reshape_and_cache", "sample", "schedule")
    assert sorted(tuple(file.split("-")[:2]) for file in files) == [(n, a) for n in names for a in ("sm_80", "sm_90")]


def test_precompiling_for_latent_attention():
    from_folder = set(precompile(ROOT / "tests/stored/format2", "--arch", 90)["files"])
    from_sizes = set(precompile("--mla", "16/8/24/16", "--dtype", "float32", "--arch", 90)["files"])
    assert len(from_sizes) == 9
    assert {file.partition("-")[0] for file in from_folder ^ from_sizes} == {"route_experts", "weight_matmul"}
    files = precompile("--mla", "5/3/5/5", "--dtype", "fp8", "--arch", 90)["files"]
    assert [file.partition("-")[0] for file in files] == ["plain_attention", "sample", "schedule"]


def test_precompiling_for_a_model_follows_its_type(tmp_path):
    manifest = json.loads((ROOT / "tests/stored/format1/kvplug.json").read_text())
    caches = [cache | {"dtype": "float16", "head_size": 12} for cache in manifest["caches"]]
    (tmp_path / "kvplug.json").write_text(json.dumps(manifest | {"dtype": "float16", "caches": caches}))
    assert precompile(tmp_path, "--arch", 90) == precompile("--head-size", 12, "--dtype", "float16", "--arch", 90)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("", "Give either a model folder, or --head-size"),
        ("--mla 128/64", "--mla is '128/64', but must be such as 128/64/128/512"),
        ("--head-size 0", "--head-size is '0'"),
        ("--head-size 64 --dtype half", "--dtype is 'half', but must be one of float32, float16, bfloat16"),
        ("--head-size 64 --kv-cache bfloat16", "--kv-cache is bfloat16, but under float16"),
        ("--head-size 64 --arch hopper", "--arch is 'hopper'"),
        ("--head-size 64 --arch sm_75", "need sm_80"),
        ("--head-size 64 --arch sm_95", "cannot compile for sm_95"),
    ],
)
def test_bad_options_are_named(arguments, words):
    assert words in precompile(*arguments.split())["error"]
