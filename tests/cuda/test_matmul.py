"""The kernels that read weights in their stored form."""

import pytest

from kvplug.testing.matmul_cases import MATMUL_CASES


@pytest.mark.parametrize("name", MATMUL_CASES)
def test_case(cuda, name):
    MATMUL_CASES[name](cuda)
