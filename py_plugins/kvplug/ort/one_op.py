"""Models of a single node."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import onnx
from onnx import helper

from kvplug.dtypes import DType
from kvplug.ops import OPS
from kvplug.ops.schema import DOMAIN, OPSET, Op, Size, TensorSpec
from kvplug.ort.session import create_cpu_session, quiet_options

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def value_info(name: str, dtype: DType, shape: Sequence[Size] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def one_op_model(op: Op, inputs: Mapping[str, TensorSpec], attributes: Mapping[str, Any]) -> onnx.ModelProto:
    """Return a model of one node. Its outputs have their schema's names, and no types, which must be inferred."""
    settings = {attribute.name: attribute.default for attribute in op.attributes} | dict(attributes)
    outputs = [tensor.name for tensor in op.outputs_with(settings)]
    node = helper.make_node(op.name, list(inputs), outputs, domain=DOMAIN, **op.version_attributes | dict(attributes))
    described = [value_info(name, *spec) for name, spec in inputs.items()]
    graph = helper.make_graph([node], op.name, described, [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@lru_cache(maxsize=256)
def one_op_session(
    op: str, inputs: tuple[tuple[str, TensorSpec], ...], attributes: tuple[tuple[str, Any], ...], threads: int | None
) -> InferenceSession:
    """Return a session for an op that another framework's model calls. Identical layers share one."""
    options = quiet_options(threads)
    # Between two calls, that framework's own threads need the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return create_cpu_session(one_op_model(OPS[op], dict(inputs), dict(attributes)).SerializeToString(), options)


# A session's threads do not survive a fork.
os.register_at_fork(after_in_child=one_op_session.cache_clear)
