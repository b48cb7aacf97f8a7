"""Property tests whose number of examples suits the back end."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emulator
from kvplug.testing.backends import OnCpu, OnGpu

# `make test-all` tries many times as many examples.
efforts = pytest.mark.parametrize("effort", [1, pytest.param(10, marks=pytest.mark.exhaustive)])


def is_emulated(backend):
    return isinstance(backend, OnGpu) and not emulator.real_gpu()


def drawing_options(backend):
    return {"compiled": isinstance(backend, OnGpu), "longest": 80 if is_emulated(backend) else 300}


def examples(backend, count):
    """Runs the decorated function of `draw` at once: `count` times on the CPU, and fewer on slow back ends."""
    count = count if isinstance(backend, OnCpu) else max(count // 3, 1)
    return lambda body: settings(max_examples=count)(given(st.data())(lambda data: body(data.draw)))()
