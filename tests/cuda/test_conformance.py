"""The independent conformance cases on the CUDA kernels. `.ci/run` names their folder, where it has one."""

import os
import sys
import warnings
from functools import partial

import pytest

from kvplug.cuda.launch import CacheCopyWarning
from kvplug.cuda.memory import uploaded
from kvplug.cuda.run import run_op
from kvplug.ops import OPS

if not (folder := os.environ.get("KVPLUG_CONFORMANCE")):
    pytest.skip("KVPLUG_CONFORMANCE is not set", allow_module_level=True)
sys.path.append(folder)
before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # that folder is not ours

import cases  # noqa: E402
import conformance  # noqa: E402

sys.dont_write_bytecode = before

GOOD = [case for case in cases.cases() if case.op in OPS]
BAD = [(case, words) for case, words in cases.bad_cases() if case.op in OPS]


def run(case, inputs, outputs, check=False):
    arrays = {id(array): array for array in (*inputs.values(), *outputs)}
    views = {key: uploaded(array) for key, array in arrays.items()}
    try:
        read, written = ([views[id(array)] for array in side] for side in (inputs.values(), outputs))
        run_op(OPS[case.op], read, written, case.attrs, check=check)
    finally:
        for key, array in arrays.items():
            array[...] = views[key].download()


def sample(cases):
    """`make test` takes every fourth, since tests/ops runs the self-test's cases on the same kernels."""
    return [pytest.param(case, marks=[pytest.mark.exhaustive] if index % 4 else []) for index, case in enumerate(cases)]


@pytest.mark.parametrize("case", sample(GOOD), ids=lambda case: f"{case.op}: {case.name}")
def test_case(cuda, case):
    conformance.check(case, run)
    if case.op == "ReshapeAndCache":
        with warnings.catch_warnings(action="ignore", category=CacheCopyWarning):
            conformance.check(case, run, in_place=False)


@pytest.mark.parametrize("case, words", BAD, ids=[case.name for case, _ in BAD])
def test_the_checking_mode_refuses(cuda, case, words):
    conformance.check_refused(case, words, partial(run, check=True))
