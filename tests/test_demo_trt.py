"""`make demo-trt`'s script, on a tiny model."""

import re
import subprocess
import sys
from collections import Counter

import pytest

import demo_trt
from kvplug import KvplugError
from kvplug.cuda.launch import PreparedPlan
from support.commands import run_json

NODES = Counter({"AttentionSchedule": 1, "AttentionLayer": 1})
STEP = ["schedule", "prepare_layer", "tensor_attention"]


@pytest.mark.exhaustive
def test_the_demo_says_that_it_is_emulated_and_counts_what_ran(stand_in, llama_source, tmp_path):
    command = [sys.executable, demo_trt.__file__, llama_source, tmp_path / "demo"]
    output = subprocess.check_output(command, text=True, errors="replace")
    assert output.startswith(demo_trt.EMULATED)
    assert re.findall(r"^\$ kvplug (\w+)", output, re.MULTILINE) == ["export", "build", "compare"]
    assert "PASSED on trt" in output
    assert re.search(r"^AttentionLayer +2 +2$", output, re.MULTILINE)
    assert "All 3 kvplug nodes ran as plugins, and launched" in output


def test_a_failed_command_stops_the_demo(tmp_path):
    with pytest.raises(KvplugError, match="`kvplug lower` failed"):
        demo_trt.run_kvplug("lower", tmp_path, "-o", tmp_path / "out")


def test_an_engine_without_plugins_fails_the_demo(stand_in, llama_copy):
    run_json("build", llama_copy, "--no-plugins", "--max-batch", 1, "--max-tokens", 32, "--max-context", 48)
    with pytest.raises(KvplugError, match="3 kvplug nodes, but 0 plugin layers ran"):
        demo_trt.answer(llama_copy, emulated=True)


def test_plugins_that_launch_nothing_fail_the_demo(stand_in, llama_copy, monkeypatch):
    run_json("build", llama_copy, "--max-batch", 1, "--max-tokens", 32)
    launch = PreparedPlan.launch
    # The sampling kernel, which alone has three tensors, must still give tokens.
    monkeypatch.setattr(PreparedPlan, "launch", lambda plan, *given: len(given[0]) == 3 and launch(plan, *given))
    with pytest.raises(KvplugError, match="launches do not match"):
        demo_trt.answer(llama_copy, emulated=True)


@pytest.mark.parametrize("lost", STEP)
def test_one_missing_launch_fails_the_demo(lost):
    demo_trt.check_counts(NODES, NODES, 2 * STEP, steps=2)
    with pytest.raises(KvplugError, match="launches do not match"):
        demo_trt.check_counts(NODES, NODES, STEP + [kernel for kernel in STEP if kernel != lost], steps=2)
