"""Finding the nodes of a CUDA session that run on the CPU because the provider has no kernel for them.

ONNX Runtime also keeps some nodes there on purpose: those that compute from shapes, with nothing else but small
constants and the graph's inputs. They cost little, and are allowed.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError

from kvplug.errors import KvplugError
from kvplug.ort.weight_files import set_entry

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

ALLOW_SWITCH = "KVPLUG_ALLOW_CPU_NODES"
SMALL_CONSTANT = 100  # elements, as in ONNX Runtime's own rule
# A node that an optimiser made is not in the graph that we can see, and is judged by its op alone.
SHAPE_ARITHMETIC = {
    *("Cast", "Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", "Add", "Div", "Equal", "Mul", "Sub", "Where"),
}

NodeKey = tuple[str, str]  # the name and the op


def record_placement(options: SessionOptions) -> None:
    set_entry(options, "session.record_ep_graph_assignment_info", "1")


def check_placement(session: InferenceSession, model: Path | bytes) -> None:
    """Refuse a session that would run part of `model` on the CPU. Its options must have had `record_placement`."""
    if os.environ.get(ALLOW_SWITCH) == "1":
        return
    on_cpu: list[NodeKey] = []
    on_gpu: list[NodeKey] = []
    for part in session.get_provider_graph_assignment_info():
        placed = on_cpu if part.ep_name == "CPUExecutionProvider" else on_gpu
        placed.extend((node.name, node.op_type) for node in part.get_nodes())
    if not on_cpu:
        return
    graph = _read_graph(model)
    known = {(node.name, node.op_type) for node in graph.node}
    allowed = _shape_arithmetic(graph, set(on_gpu) - set(on_cpu))
    allowed |= {(name, op) for name, op in set(on_cpu) - known if op in SHAPE_ARITHMETIC}
    if stranded := [key for key in on_cpu if key not in allowed]:
        ops = ", ".join(f"{count} {op}" for op, count in Counter(op for _, op in stranded).most_common())
        raise KvplugError(
            f"ONNX Runtime's CUDA provider has no kernel for some of the model's nodes ({ops}; the first is "
            f"'{stranded[0][0]}'). They would run on the CPU, with copies to and from the GPU in every step. Upgrade "
            f"onnxruntime-gpu, export the model in another type, or use another back end. "
            f"{ALLOW_SWITCH}=1 runs it anyway."
        )


def _shape_arithmetic(graph: onnx.GraphProto, on_gpu: set[NodeKey]) -> set[NodeKey]:
    """Return the nodes that are not on the GPU, and that need nothing from it but shapes."""
    constants = {"", *(tensor.name for tensor in graph.initializer if math.prod(tensor.dims) <= SMALL_CONSTANT)}
    inputs = {value.name for value in graph.input}
    from_shapes: set[str] = set()
    found = set()
    for node in graph.node:
        key = (node.name, node.op_type)
        operands = set(node.input) - constants
        if node.op_type in ("Shape", "Size"):
            from_shapes.update(node.output)
        elif key in on_gpu:
            continue
        elif not operands:
            constants.update(node.output)
        elif operands & from_shapes and operands - from_shapes <= inputs:
            from_shapes.update(node.output)
        else:
            continue
        found.add(key)
    return found


def _read_graph(model: Path | bytes) -> onnx.GraphProto:
    try:
        return onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes()).graph
    except DecodeError:  # an .ort file
        return onnx.GraphProto()
