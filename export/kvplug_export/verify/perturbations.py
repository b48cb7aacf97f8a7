"""Graph passes that change a model as much as another correct implementation might. Each changes it in place."""

from typing import Any, NamedTuple

import ml_dtypes
import onnx_ir as ir

from kvplug.dtypes import INT8
from kvplug.graph.metadata import EXACT_KEY
from kvplug.graph.passes.matmuls.matrices import INTEGERS
from kvplug.graph.toolkit import (
    FUSED_EXPERTS,
    MATMUL_NBITS,
    Builder,
    attribute,
    caches,
    in_group,
    infer_types,
    kind,
    matmul_weight,
    operand,
    tensor_of,
)
from kvplug.ops.schema import ACTIVATION
from kvplug_export.io.onnx_files import our_nodes

# These op types, in any domain, round activations to integers.
ROUNDING_OPS = {"MatMulNBits", "MatMulInteger", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear"}
ACTIVATION_BLOCK = 32  # activations that share a scale in the CPU's integer products
# The relative change to keys and values: some hundred times float32's own error, so that many roundings flip.
PERTURBATION = 2**-13
# Values for `reroute`'s `lead`, as a fraction of a token's best router score.
NEAR_TIE = 2e-5  # some ten times what float32's rounding does to a deep model's scores
ANY_LEAD = 2.0


def rounds_coarsely(model: ir.Model) -> bool:
    """Return whether the model rounds anything to fewer bits than its activations have."""
    infer_types(model)
    narrower = {cache.dtype for cache in caches(model)} - {value.dtype for value in in_group(model, ACTIVATION)}
    return bool(narrower) or any(node.op_type in ROUNDING_OPS or _integer_inputs(node) for node in model.graph)


def _integer_inputs(node: ir.Node) -> int:
    """Return the number of inputs of a matmul with integer weights, and 0 for any other node."""
    weight = matmul_weight(node)
    return weight.shape[-2] if weight and tensor_of(weight.data).dtype in INTEGERS else 0


def cache_steps(model: ir.Model) -> dict[str, tuple[float, float]]:
    """Return, for each cache output, the absolute and the relative change that one flipped rounding can make."""
    finfo: Any = ml_dtypes.finfo
    types = {str(cache.name): cache.dtype.numpy() for cache in caches(model) if cache.is_graph_output() and cache.dtype}
    limits = {name: finfo(dtype) for name, dtype in types.items() if dtype != INT8}
    floats = {name: (float(limit.smallest_subnormal), float(limit.eps)) for name, limit in limits.items()}
    return dict.fromkeys(types, (1.0, 0.0)) | floats


def perturb(model: ir.Model) -> None:
    """Make many of a float32 model's roundings, of caches and of activations, go the other way."""
    op = Builder(model.graph)
    activations = in_group(model, ACTIVATION)
    # Products then keep their activations exact, as on a GPU.
    model.metadata_props[EXACT_KEY] = "1"
    for node in model.graph:
        if kind(node) == MATMUL_NBITS:
            node.attributes.pop("accuracy_level", None)
    for node in our_nodes(model):
        for index, value in enumerate(node.inputs):
            if node.op_type == "ReshapeAndCache" and value in activations:
                with op.after(value):
                    node.replace_input_with(index, op("Mul", value, 1 + PERTURBATION))


def round_activations(model: ir.Model) -> None:
    """In a float32 model, round to 8 bits what integer weights multiply, as the CPU's kernels do."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if not (inputs := _integer_inputs(node)):
            continue
        with op.before(node):
            padded = op("Pad", node.inputs[0], [0, -inputs % ACTIVATION_BLOCK], None, [-1])
            blocks = op("Reshape", padded, [-1, ACTIVATION_BLOCK])
            steps = op("Div", op("Max", op("ReduceMax", op("Abs", blocks), [1]), 1e-30), 127.0)
            rounded = op("Reshape", op("Mul", op("Round", op("Div", blocks, steps)), steps), op("Shape", padded))
            node.replace_input_with(0, op("Slice", rounded, [0], [inputs], [-1]))


class Router(NamedTuple):
    """A node that gives each token the experts with the highest scores."""

    node: ir.Node
    input: int  # the index of the scores among its inputs
    top_k: ir.Value | list[int]  # how many experts a token gets
    axis: int

    @property
    def scores(self) -> ir.Value:
        return operand(self.node, self.input)

    def last_choice(self, op: Builder) -> tuple[ir.Value, ir.Value]:
        """Add nodes for the score of each token's last choice, and for the largest magnitude of its choices."""
        chosen, _ = op.many("TopK", 2, self.scores, self.top_k, axis=self.axis)
        return op("ReduceMin", chosen, [self.axis]), op("ReduceMax", op("Abs", chosen), [self.axis])


def routers(model: ir.Model) -> list[Router]:
    found = []
    for node in model.graph:
        if kind(node) in FUSED_EXPERTS:
            found.append(Router(node, 1, [attribute(node, "k", 1)], -1))
        # A TopK of the smallest sorts tokens by their expert, and one whose indices are not read chooses nothing.
        elif kind(node) == "TopK" and attribute(node, "largest", 1) and node.outputs[1].uses():
            found.append(Router(node, 0, operand(node, 1), attribute(node, "axis", -1)))
    return found


def reroute(model: ir.Model, lead: float) -> None:
    """In a float32 model, let the runner-up replace a token's last choice of expert that is within `lead` of it."""
    op = Builder(model.graph)
    for router in routers(model):
        scores = router.scores
        with op.before(router.node):
            last, largest = router.last_choice(op)
            lowered = op("Sub", scores, op("Mul", largest, lead))
            router.node.replace_input_with(router.input, op("Where", op("Equal", scores, last), lowered, scores))
