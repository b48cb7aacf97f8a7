"""Checks of a model's nodes, for faults that a runtime would hide from the op.

Runtimes drop an attribute that the op does not ask for, and ignore the opset of a custom domain. TensorRT's parser
keeps only the low 32 bits of an integer. Older ONNX Runtimes abort the process as they load a node that lacks an
output.
"""

from collections.abc import Iterable, Iterator

import onnx

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, find_op
from kvplug.ops.checks import check_attribute_names, check_range, naming
from kvplug.ops.schema import Op


def walk(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Yield each node of the graph, its subgraphs and the model's functions, with our domain's opset in its scope."""
    for body, imports in ((model.graph, ()), *((function, function.opset_import) for function in model.functions)):
        opset = next((entry.version for entry in (*imports, *model.opset_import) if entry.domain == DOMAIN), 1)
        yield from ((node, opset) for node in _with_subgraphs(body.node))


def check_nodes(nodes: Iterable[tuple[onnx.NodeProto, int]]) -> None:
    """Check each of our nodes that `walk` found against the version of its op that its opset selects."""
    for node, opset in nodes:
        if node.domain == DOMAIN:
            with naming(op := find_op(node.op_type, opset)):
                _check_version(op, node, opset)
                check_attribute_names(op, [attribute.name for attribute in node.attribute])
                _check_integers(op, node)
                _check_outputs(op, node)


def _check_version(op: Op, node: onnx.NodeProto, opset: int) -> None:
    """Refuse a node whose plugin_version, by which the runtimes choose, disagrees with the opset."""
    named = next((given.s for given in node.attribute if given.name == "plugin_version" and given.s), b"1")
    if named != str(op.since_version).encode():
        raise KvplugError(
            f"plugin_version is '{named.decode(errors='replace')}', "
            f"but in opset {opset} of {DOMAIN} it must be '{op.since_version}'."
        )


def _check_integers(op: Op, node: onnx.NodeProto) -> None:
    declared = {attribute.name: attribute for attribute in op.attributes if attribute.kind is int}
    for given in node.attribute:
        if given.name in declared:
            check_range(declared[given.name], [given.i] if given.HasField("i") else given.ints)


def _check_outputs(op: Op, node: onnx.NodeProto) -> None:
    flags = {attribute.name: attribute.default for attribute in op.attributes}
    flags |= {given.name: given.i for given in node.attribute}  # 0 where a function's caller gives the value
    for index, tensor in enumerate(op.outputs):
        if tensor.is_present(flags) and not any(node.output[index : index + 1]):
            reason = f", but {tensor.present_if} is 1" if tensor.present_if else ""
            raise KvplugError(f"output {tensor.name} is missing{reason}.")


def _with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_subgraphs(attribute.g.node)
