"""The pass that fuses attention layers: what it takes into the node, and that the result is the same either way."""

from collections import Counter
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from kvplug.dtypes import FLOAT32, INT8
from kvplug.graph.passes.attention_layers import fuse_attention_layers
from kvplug.graph.toolkit import Builder
from kvplug.ops.schema import DOMAIN, FUSED_DOMAIN
from kvplug.testing.backends import reference
from kvplug.testing.layer_cases import fused_reference, layer_inputs

pytestmark = pytest.mark.fast

HIDDEN, HEADS, KV_HEADS, SIZE = 12, 4, 2, 8
STEP = ("key_cache", "value_cache", "slot_mapping", "block_table", "seq_lens", "cu_seqlens_q")
weights = partial(np.random.default_rng(0).standard_normal, dtype=FLOAT32)
WEIGHT = weights(SIZE)


def step_inputs(cache=FLOAT32):
    inputs, _ = layer_inputs([20, 7], [4, 3], heads=(HEADS, KV_HEADS), sizes=(SIZE, SIZE), dtype=FLOAT32, cache=cache)
    tensors = {"hidden": (7, HIDDEN), "cos": (7, 1, SIZE), "sin": (7, 1, SIZE)}
    return {name: inputs[name] for name in STEP} | {name: weights(shape) for name, shape in tensors.items()}


def columns(op, rows, start, end=SIZE, step=1):
    return op("Slice", rows, [start], [end], [-1], [step])


def halves(op, rows, cos, sin):
    turned = op("Concat", op("Neg", columns(op, rows, SIZE // 2)), columns(op, rows, 0, SIZE // 2), axis=-1)
    return op("Add", op("Mul", rows, cos), op("Mul", turned, sin))


def backwards(op, rows, cos, sin):
    turned = op("Concat", columns(op, rows, SIZE // 2), op("Neg", columns(op, rows, 0, SIZE // 2)), axis=-1)
    return op("Add", op("Mul", sin, turned), op("Mul", cos, rows))


def pairs(op, rows, cos, sin, interleaves=True):
    first, second = (columns(op, rows, start, step=2) for start in range(2))
    cos, sin = (columns(op, table, SIZE // 2) for table in (cos, sin))
    parts = [
        op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
        op("Add", op("Mul", first, sin), op("Mul", second, cos)),
    ]
    if not interleaves:
        return op("Concat", *parts, axis=-1)
    return op("Reshape", op("Concat", *(op("Unsqueeze", part, [3]) for part in parts), axis=3), [0, 0, SIZE])


def end_only(op, rows, cos, sin):
    return op("Concat", columns(op, rows, 0, 2), columns(op, halves(op, rows, cos, sin), 2), axis=-1)


def shifted(op, rows, cos, sin):
    turned = op("Concat", op("Neg", columns(op, rows, 3)), columns(op, rows, 0, 3), axis=-1)
    return op("Add", op("Mul", rows, cos), op("Mul", turned, sin))


def rms_norm(op, rows, axes=(-1,), weight=WEIGHT):
    root = op("Sqrt", op("Add", op("ReduceMean", op("Pow", rows, 2.0), axes), 0.25))
    return op("Mul", op("Div", rows, root), weight)


def normed(op, rows, cos, sin, **options):
    return halves(op, rms_norm(op, rows, **options), cos, sin)


def unchanged(op, rows, cos, sin):
    return rows


def layer_model(inputs, query=halves, key=None, write=None, attentions=({},)):
    """One layer. `query` and `key` make them from their projections, and the others are attributes of its nodes."""
    values = {
        name: ir.val(
            name, ir.DataType.from_numpy(array.dtype), ["tokens" if len(array) == 7 else len(array), *array.shape[1:]]
        )
        for name, array in inputs.items()
    }
    graph = ir.Graph([*values.values()], [], nodes=[], opset_imports={"": 21, DOMAIN: 1}, name="layer")
    op = Builder(graph)
    q, k, v = (
        op("Reshape", op("MatMul", values["hidden"], 0.3 * weights((HIDDEN, heads * SIZE))), [-1, heads, SIZE])
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    q = query(op, q, values["cos"], values["sin"])
    k = (key or query)(op, k, values["cos"], values["sin"])
    key_cache, value_cache, slots, *indices = map(values.get, STEP)
    caches = op.many(f"{DOMAIN}.ReshapeAndCache", 2, k, key_cache, slots, v, value_cache, **write or {})
    graph.outputs.extend(
        [*(op(f"{DOMAIN}.XQAAttention", q, *caches, *indices, **each) for each in attentions), *caches]
    )
    return ir.Model(graph, ir_version=10)


def evaluated(model, inputs):
    values = inputs | {name: value.const_value.numpy() for name, value in model.graph.initializers.items()}
    for node in ir.to_proto(model).graph.node:
        if run := {DOMAIN: reference, FUSED_DOMAIN: fused_reference}.get(node.domain):
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            results = run(node.op_type, dict(enumerate(map(values.get, node.input))), **attributes)
        else:
            results = ReferenceEvaluator(node, opsets={"": 21}).run(None, {name: values[name] for name in node.input})
        values |= dict(zip(node.output, results, strict=True))
    return {output.name: values[output.name] for output in model.graph.outputs}


def fused(inputs, **layer):
    """Fuse a layer, check that its results stay the same, and return its nodes."""
    model = layer_model(inputs, **layer)
    expected = evaluated(model, inputs)
    fuse_attention_layers(model)
    found = evaluated(model, inputs)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5)
    return list(model.graph)


ROTATED = {"rotary_size": SIZE, "interleaved": 0}
NORMED = {"q_epsilon": 0.25, "k_epsilon": 0.25}
LAYERS = {
    "nothing": ({"query": unchanged}, {}),
    "halves": ({}, ROTATED),
    "the other direction": ({"query": backwards}, ROTATED),
    "pairs": ({"query": pairs}, ROTATED | {"interleaved": 1}),
    "norms": ({"query": normed}, ROTATED | NORMED),
    "a norm on the keys alone": ({"key": normed}, ROTATED | {"k_epsilon": 0.25}),
    "norms without a rotation": ({"query": lambda op, rows, *_: rms_norm(op, rows)}, NORMED),
    "a norm over all heads": ({"query": partial(normed, axes=(-2, -1))}, ROTATED),
    "a norm with weights for each head": ({"key": partial(normed, weight=weights((KV_HEADS, SIZE)))}, ROTATED),
    "a norm after the rotation": ({"query": lambda op, *given: rms_norm(op, halves(op, *given))}, NORMED),
    "a scaled query": ({"query": lambda op, *given: op("Mul", halves(op, *given), 0.5), "key": halves}, {}),
    "a negated query": ({"query": lambda op, rows, *_: op("Neg", rows), "key": unchanged}, {}),
    "keys turned another way": ({"key": backwards}, {}),
    "keys with other tables": ({"key": lambda op, rows, cos, sin: halves(op, rows, sin, cos)}, {}),
    "pairs that end as halves": ({"query": partial(pairs, interleaves=False)}, {}),
    "a rotation of the last columns": ({"query": end_only}, {}),
    "columns that are no pairs": ({"query": shifted}, {}),
    "the same angles for every token": ({"query": lambda op, rows, *_: halves(op, rows, WEIGHT, -WEIGHT)}, {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_what_the_kernel_can_do_moves_into_the_node_and_the_rest_stays_outside(name):
    layer, inside = LAYERS[name]
    _, node = [node for node in fused(step_inputs(), **layer) if node.domain]
    assert node.op_type == "AttentionLayer"
    assert {key: item.value for key, item in node.attributes.items() if key in ROTATED | NORMED} == inside


def test_one_matmul_is_all_that_is_left_of_a_whole_layer():
    nodes = Counter(node.op_type for node in fused(step_inputs(), query=normed))
    assert nodes == {"Concat": 1, "MatMul": 1, "Reshape": 3, "AttentionSchedule": 1, "AttentionLayer": 1}


def test_further_readers_of_the_caches_share_the_schedule_of_their_window():
    attentions = [{"window": 5}, {}, {"window": 5, "scale": 0.5}]
    nodes = [node for node in fused(step_inputs(), query=normed, attentions=attentions) if node.domain]
    kinds = Counter(node.op_type for node in nodes)
    assert kinds == {"AttentionSchedule": 2, "AttentionLayer": 1, "SharedCacheLayer": 2}
    inside = {key: item.value for key, item in nodes[-1].attributes.items() if key in ROTATED | NORMED}
    assert inside == ROTATED | {"q_epsilon": 0.25}


def test_a_further_reader_that_is_not_causal_keeps_its_stored_op():
    nodes = fused(step_inputs(), attentions=[{}, {"causal": 0}])
    assert [node.op_type for node in nodes if node.domain] == ["AttentionSchedule", "AttentionLayer", "XQAAttention"]


@pytest.mark.parametrize("write, attention", [({}, {"causal": 0}), ({"k_scales": [0.03]}, {"k_scales": [0.04]})])
def test_a_layer_that_the_node_cannot_express_keeps_its_stored_ops(write, attention):
    nodes = fused(step_inputs(INT8), write=write, attentions=[attention])
    assert [node.op_type for node in nodes if node.domain] == ["ReshapeAndCache", "XQAAttention"]
