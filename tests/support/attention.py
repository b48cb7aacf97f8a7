"""What the tests of the three attention ops share."""

import numpy as np
import pytest

from kvplug.dtypes import FLOAT16, FLOAT32
from kvplug.testing import judge

# At the sizes that tensor cores take, float16 runs on them and float32 on the plain kernel.
both_cuda_kernels = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)


def checker(op, **usual):
    def check(backend, inputs, **attributes):
        judge.check(backend, op, inputs, return_lse=1, **usual | attributes)

    return check


def viewer(op, **usual):
    def seen(backend, inputs, **attributes):
        """The keys that each token sees, where all scores are 0 and each value is one-hot."""
        output, lse = backend(op, inputs, return_lse=1, **usual | attributes)
        keys = [np.flatnonzero(row).tolist() for row in output[:, 0]]
        np.testing.assert_allclose(np.exp(lse[:, 0]), [*map(len, keys)], rtol=1e-5)
        return keys

    return seen
