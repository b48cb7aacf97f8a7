"""The cases of `kvplug selftest`, on every build of the kernels."""

import pytest

from kvplug.testing.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_case(kernels, name):
    CASES[name](kernels)
