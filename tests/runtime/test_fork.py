"""A forked child works or gets a clear error, and exits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvplug
from support.commands import run_json

MODEL = Path(__file__).parent.parent / "stored/format1"
PROGRAM = """
import os, signal, sys, threading
import numpy as np
import kvplug
from kvplug.backends.cpu import CpuRunner

def tokens():
    return llm.generate([[5, 6, 7]], max_new_tokens=8, stop_tokens=[])[0].tokens

def attended():
    layer.reset_kv_cache()
    layer.prefill(qkv, out := np.empty((2, 64, 64), np.float32))
    return out.tolist()

llm = kvplug.LLM(sys.argv[1], threads=3, draft=sys.argv[1])
layer = kvplug.PackedQKVAttention(4, 2, 16, threads=3)
layer.initialize_kv_cache(2, 64)
qkv = np.random.default_rng(0).standard_normal((2, 64, 128), np.float32)
expected = tokens(), attended()
(batch := llm.batch()).add([5, 6])

run, in_step, forked = CpuRunner.run, threading.Event(), threading.Event()
if sys.argv[2] == "in a step":
    CpuRunner.run = lambda *given: (in_step.set(), forked.wait(), run(*given))[-1]
    threading.Thread(target=tokens).start()
    in_step.wait()
    CpuRunner.run = run

if os.fork() == 0:
    signal.alarm(120)  # a hang must not outlive the test
    try:
        batch.step()
    except kvplug.KvplugError as error:
        print(error)
    llm.clear_cache()
    print("child", (tokens(), attended()) == expected)
    sys.exit()
forked.set()
print("status", os.wait()[1])
print("parent", (tokens(), attended()) == expected)
"""


@pytest.mark.parametrize("moment", ["idle", "in a step"])
def test_a_child_generates_and_exits_and_the_parent_goes_on(moment):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, MODEL, moment], text=True).splitlines() == [
        "This batch or stream began before the process forked. Start a new one in the child.",
        "child True",
        "status 0",
        "parent True",
    ]


def test_a_child_does_not_load_another_model_in_its_place(tmp_path, monkeypatch):
    llm = kvplug.LLM(folder := shutil.copytree(MODEL, tmp_path / "model"))
    shutil.copytree(MODEL.with_name("format2"), folder, dirs_exist_ok=True)
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(kvplug.KvplugError, match="has changed since it was loaded"):
        llm.generate([[5]])


def test_a_child_is_told_that_cuda_does_not_survive(tensorrt, llama_copy, monkeypatch):
    run_json("build", llama_copy, "--max-tokens", 8)
    llm = kvplug.LLM(llama_copy, backend="trt")
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(kvplug.KvplugError, match=r"CUDA does not survive a fork.*spawn"):
        llm.generate([[5]])
