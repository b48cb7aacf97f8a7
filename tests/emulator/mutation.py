"""Kernels with defects that can be turned on. MUTANT(n, wrong, right) is `wrong` in mutant n alone."""

from contextlib import nullcontext

import pytest

import emulator
from emulator.harness import DriverError, compile_kernel, launch

PRELUDE = """
#define MUTANT(n, wrong, right) (mutant == n ? (wrong) : (right))
#define UNLESS(n) if (mutant != n)
#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))
#line 1
"""


def kernel_of(source, architecture=90):
    """The mutant is a run-time argument, so that the compiler cannot reason its defect away."""
    return compile_kernel(PRELUDE + source, architecture)


def mutants(*faults):
    """Mutant 0 is the sound kernel. Each runs in order and shuffled: a check must not depend on which came first."""
    cases = pytest.mark.parametrize(("mutant", "fault"), list(enumerate([None, *faults])))
    return lambda test: cases(pytest.mark.parametrize("seed", [None, 1, 2])(test))


def expect(fault, seed, kernel, *arguments, **options):
    """Returns whether the kernel was one that should finish."""
    order = nullcontext() if seed is None else emulator.block_order(seed)
    with order, pytest.raises(DriverError, match=fault) if fault else nullcontext():
        launch(kernel, *arguments, **options)
    return not fault
