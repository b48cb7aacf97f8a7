"""The node builder of the graph toolkit."""

import onnx
import onnx_ir as ir
import pytest

from kvplug.graph.toolkit import FLOAT, Builder, redirect

pytestmark = pytest.mark.fast

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
main (float16[2] x, bool flag) => (float16[2] y) {
    y = If (flag) <
        then_branch = yes () => (float16[2] b) { a = Neg(x)  b = Abs(a) },
        else_branch = no () => (float16[2] c) { c = Relu(x) }
    >
}
"""


def test_two_builders_in_turn_never_repeat_a_name_even_in_a_subgraph():
    model = ir.from_onnx_text(MODEL)
    branch = model.graph[0].attributes["then_branch"].as_graph()
    value = branch[0].outputs[0]
    for _ in range(2):
        op = Builder(model.graph)
        uses = value.uses()
        with op.after(value):
            redirect(uses, op.cast(op.cast(value, FLOAT), ir.DataType.FLOAT16))
    assert [node.op_type for node in branch] == ["Neg", "Cast", "Cast", "Cast", "Cast", "Abs"]
    onnx.checker.check_model(ir.to_proto(model))


def test_equal_constants_share_an_initializer_and_a_needless_cast_adds_nothing():
    graph = ir.from_onnx_text(MODEL).graph
    op = Builder(graph)
    assert op.constant(1.0) is op.constant(1.0) is not op.constant(1)
    assert op.cast(op.constant(1.0), FLOAT) is op.constant(1.0)
    assert len(graph) == 1
