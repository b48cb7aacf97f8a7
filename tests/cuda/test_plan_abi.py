"""Plans change only together with PLAN_ABI_VERSION, because saved engines depend on them."""

import hashlib
import json
from dataclasses import astuple, replace
from itertools import product

import pytest

from kvplug.cuda import compiler
from kvplug.cuda.device import Device
from kvplug.cuda.plan import PLAN_ABI_VERSION
from kvplug.cuda.plans import kernels_up_to, plan_call, schedule
from kvplug.cuda.plans.tiling import choices, tuning_key
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32
from kvplug.ops import OPS
from kvplug.ops.checks import check_call
from kvplug.ops.schema import TensorSpec
from support.layers import layer_calls
from support.recurrent_calls import recurrent_calls
from support.weights import weight_calls

pytestmark = pytest.mark.fast

# Add a line for each new version. Replace one only if you have changed the sample below, and no planner.
FINGERPRINTS = {
    1: "69c339463d2376281d52f2e9c116eaad",
    2: "b897e363b9906edd91e07c6c651fd04d",
    3: "fe2222541ff9cc585bea397fabc250f3",
    4: "eaecc4cf427f2ce2203ab5685ac558da",
    5: "612f5026ce8b199f1c685c36eec861bd",
}

H100 = Device(90, 132, 50 * 2**20)
TUNABLE = Variant("XQAAttention", FLOAT16, FLOAT16, 128, 128)
DEVICES = [
    Device(80, 108, 40 * 2**20),
    Device(89, 58, 48 * 2**20),
    Device(120, 170, 96 * 2**20),
    H100,
    replace(H100, hopper=True),
    replace(H100, tuned=((tuning_key(TUNABLE, 16), "1x16 rows, 8x16 keys, 2 stages, split cost 4"),)),
]
# (tokens, batch): one decode, many decodes, drafts, one prefill, and a mixed step.
STEPS = [(1, 1), (64, 64), (35, 7), (2048, 1), (700, 9)]
TYPES = [(FLOAT16, FLOAT16), (BFLOAT16, INT8), (FLOAT16, FLOAT8), (FLOAT32, FLOAT32)]


def sample_calls(tokens, batch, dtype, cache_type):
    """Yield (op, inputs, attributes). The values differ from each other, so that two swapped fields show."""

    def rows(*shape, count=tokens):
        return TensorSpec(dtype, (count, *shape))

    def cache(heads, size):
        return TensorSpec(cache_type, (1000, 16, heads, size))

    def scales(**values):
        return values if cache_type.itemsize == 1 else {}

    table, lengths, bounds, slots, tree = (
        TensorSpec(INT32, shape) for shape in ((batch, 300), (batch,), (batch + 1,), (tokens,), (tokens, 3))
    )
    kv_scales = scales(k_scales=[0.25 * head for head in range(1, 9)], v_scales=[3.0])

    placed = {"k_strides": [2000, 128, 1], "k_offset": 24}
    yield "ReshapeAndCache", [rows(2000), cache(8, 128), slots, rows(8, 64), cache(8, 64)], placed | kv_scales
    yield "ReshapeAndCache", [rows(1, 576), cache(1, 576), slots], {"has_value": 0}

    for size in (64, 100, 128, 256, 512):
        yield "XQAAttention", [rows(32, size), cache(8, size), cache(8, size), table, lengths, bounds], {}
    features = {"window": 77, "softcap": 30.0, "scale": 0.3, "sinks": [0.5] * 40, "return_lse": 1}
    placed = {"q_strides": [8000, 192, 1], "q_offset": 48, "num_heads": 40}
    inputs = [rows(8000), cache(8, 192), cache(8, 128), table, lengths, bounds, tree]
    yield "XQAAttention", inputs, features | placed | kv_scales

    packed = [rows(16, 128, count=5000), rows(16, 96, count=5000)]
    inputs = [rows(16, 192), *packed, cache(1, 576), table, bounds, bounds, lengths]
    yield "MLAPrefill", inputs, {"causal": 0} | scales(cache_scale=0.5)
    if cache_type == FLOAT8:
        inputs[:3] = [spec._replace(dtype=FLOAT8) for spec in inputs[:3]]
        yield "MLAPrefill", inputs, {"q_scale": 2.0, "k_scale": 3.0, "v_scale": 5.0, "cache_scale": 7.0}

    for size, latent in ((576, 512), (288, 256)):
        attributes = {"latent_size": latent, "scale": 0.1} | scales(cache_scale=0.5)
        yield "MLADecode", [rows(16, size), cache(1, size), table, lengths, bounds], attributes

    yield "MergeAttention", [rows(32, 128), TensorSpec(FLOAT32, (tokens, 32))] * 2, {}


def fingerprint():
    """Hash the values in every sample plan. The names of Python's fields and classes do not count."""
    facts = [[tuning_key(TUNABLE, 16), *choices(TUNABLE, 16, H100)]]  # engines store tuned choices by these names
    for step, types in product(STEPS, TYPES):
        calls = [(OPS[name], check_call(OPS[name], *call)) for name, *call in sample_calls(*step, *types)]
        calls += [*layer_calls(*step, 35, *types), *weight_calls(step[0], types[0]), *recurrent_calls(*step, types[0])]
        for op, call in calls:
            for device in DEVICES:
                plan = plan_call(op, call, device)
                embedded = sorted(map(str, kernels_up_to(op, call, device)))
                facts.append([astuple(device), astuple(plan), embedded])
    text = json.dumps(facts, sort_keys=True, default=lambda constants: hashlib.sha256(constants).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def test_plans_are_those_of_the_abi_version():
    found = fingerprint()
    assert FINGERPRINTS.get(PLAN_ABI_VERSION) == found, (
        f"The plans have changed. Raise PLAN_ABI_VERSION in kvplug/cuda/plan.py, and record {found} for it here."
    )


@pytest.mark.parametrize("constant, value", [("THREADS", 128), ("WORK_ITEM_BYTES", 64), ("MAX_LENGTH", 4096)])
def test_a_changed_launch_workspace_or_parameter_is_noticed(monkeypatch, constant, value):
    monkeypatch.setattr(schedule, constant, value)
    assert fingerprint() != FINGERPRINTS[PLAN_ABI_VERSION]


def test_a_comment_in_a_kernel_changes_nothing(monkeypatch):
    for name, source in compiler.sources().items():
        monkeypatch.setitem(compiler.sources(), name, b"// A comment.\n" + source)
    assert fingerprint() == FINGERPRINTS[PLAN_ABI_VERSION]
