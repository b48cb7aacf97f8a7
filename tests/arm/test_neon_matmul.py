"""The products with stored matrices on NEON, with and without its dot product."""

import pytest

import arm
from arm.test_neon import OnArm
from kvplug.dtypes import BFLOAT16, INT8
from kvplug.ops.cpu import Activation
from ops import test_cpu_matmul as cases
from support.matrices import INT4, RANGES, TYPES, numbered, offered, stored

pytestmark = pytest.mark.skipif(not arm.is_installed(), reason=f"it needs {arm.COMPILER} and {arm.EMULATOR}")

CORES = {"neon": "cortex-a53", "neondot": "cortex-a76"}


class ArmProducts:
    def __init__(self, host):
        self.on_arm = OnArm(host)

    def __call__(self, op, weights, inputs, exact=False, **attributes):
        send = self.on_arm.host.stdin.write
        send(b"matrices %d\n%b" % (len(weights), bytes(offered(weights, exact)._sources)))
        for matrix, _ in weights:
            for part in filter(None, (matrix.values, matrix.scales, matrix.zero_points)):
                content = part.initializer.const_value.tobytes()
                send(b" %d\n%b" % (len(content), content))
        copies = {name: array.copy() for name, array in inputs.items()}
        return self.on_arm(op, copies, **numbered(weights), **attributes)


@pytest.fixture(scope="module", params=CORES)
def kernels_name(request):
    return request.param


@pytest.fixture(scope="module", params=["quick", pytest.param("shipped", marks=pytest.mark.exhaustive)])
def products(request, kernels_name):
    with arm.start_host(request.param == "shipped", CORES[kernels_name]) as host:
        products = ArmProducts(host)
        assert products.on_arm.kernels == kernels_name
        yield products


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_each_type_and_height_of_tile(products, dtype):
    weight = stored(dtype, 70, 33, zero_points=dtype.name.startswith("u"))
    for count in (1, 2, 3, 5, 18):
        rows = cases.int8_rows(count, 70)
        cases.assert_product(cases.multiply(products, weight, rows), rows, weight)


@pytest.mark.parametrize("dtype", RANGES, ids=str)
def test_the_largest_products_do_not_saturate(products, dtype):
    cases.test_the_largest_products_do_not_saturate(products, dtype)


def test_extreme_rows(products):
    cases.test_huge_tiny_and_broken_rows_do_not_touch_the_others(products, INT4)


def test_what_surrounds_a_product(products):
    cases.test_joined_matrices_with_a_norm_a_bias_and_a_residual_or_rotation(products, 1, INT8)
    cases.test_a_gated_mlp(products, Activation.TANH_GELU, (INT4, INT8, BFLOAT16))
