"""The ops of the ONNX domain `kvplug`. Importing this registers them with the onnx package."""

from typing import Any

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.causal_conv1d import CAUSAL_CONV1D
from kvplug.ops.checks import check_arrays, naming
from kvplug.ops.fused import FUSED_OPS
from kvplug.ops.gated_linear_attention import GATED_LINEAR_ATTENTION
from kvplug.ops.merge_attention import MERGE_ATTENTION
from kvplug.ops.mla_decode import MLA_DECODE
from kvplug.ops.mla_prefill import MLA_PREFILL
from kvplug.ops.onnx_schema import register_with_onnx
from kvplug.ops.reshape_and_cache import RESHAPE_AND_CACHE
from kvplug.ops.schema import DOMAIN, OPSET, Op
from kvplug.ops.xqa_attention import XQA_ATTENTION

__all__ = ["DOMAIN", "OPSET", "reference"]

# Every version of every op, by name and since_version. A version is never removed, because stored models use it.
REGISTRY = {
    (op.name, op.since_version): op
    for op in (
        RESHAPE_AND_CACHE,
        XQA_ATTENTION,
        MLA_PREFILL,
        MLA_DECODE,
        MERGE_ATTENTION,
        CAUSAL_CONV1D,
        GATED_LINEAR_ATTENTION,
    )
}


def find_op(name: str, opset: int = OPSET) -> Op:
    """Return the version of an op that a model with this opset of our domain uses: the newest that is not newer."""
    if opset > OPSET:
        raise KvplugError(
            f"The model uses opset {opset} of {DOMAIN}, but this release has opset {OPSET}. Upgrade kvplug."
        )
    for version in range(opset, 0, -1):
        if (name, version) in REGISTRY:
            return REGISTRY[name, version]
    known = dict.fromkeys(other for other, version in REGISTRY if version <= opset)
    raise KvplugError(
        f"This release of kvplug has no op {name} in opset {opset}. It has: {', '.join(known) or 'none'}."
    )


def find_plugin(name: str, opset: int = OPSET) -> Op:
    """Return an op that a GPU back end may be asked to run: a stored one, or a fused one."""
    return FUSED_OPS.get(name) or find_op(name, opset)


# The latest version of each op. Versions only add to one another, so it also names the inputs of any stored node.
OPS = {name: find_op(name) for name, _ in REGISTRY}

for _op in REGISTRY.values():
    register_with_onnx(_op)


def reference(op_name: str, /, *inputs: Array, **attributes: Any) -> list[Array]:
    """Run an op's NumPy definition, in float64, and return its outputs. No input is changed."""
    op = find_op(op_name)
    call = check_arrays(op, inputs, attributes)
    if op.check_indices:
        with naming(op):
            op.check_indices(call, dict(zip(call.inputs, inputs, strict=True)))
    outputs = op.reference(call, *inputs)
    return [output.astype(spec.dtype, copy=False) for output, spec in zip(outputs, call.outputs, strict=True)]
