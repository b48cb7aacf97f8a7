"""Cases that build real TensorRT engines with the plugins, and run them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import helper

import kvplug.trt
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.dtypes import FLOAT16
from kvplug.ops import DOMAIN, OPSET
from kvplug.ops.schema import Op
from kvplug.ort.one_op import value_info
from kvplug.testing.backends import BoundCases, OnGpu, bind_cases, one_node_model, reference
from kvplug.testing.cases import CASES
from kvplug.testing.inputs import attention_inputs, write_inputs
from kvplug.testing.judge import Mismatch, allowance_for, assert_close, assert_same
from kvplug.testing.layer_cases import LAYER_CASES
from kvplug.testing.matmul_cases import MATMUL_CASES
from kvplug.trt.builder import build_engine
from kvplug.trt.cache_guard import updating_in_place
from kvplug.trt.engine import Context, Engine
from kvplug.trt.shapes import ShapeRange

# Each takes a build of some seconds, so they are few.
CHOSEN = [
    "XQAAttention: decode, float32",
    "XQAAttention: mixed step, float16",
    "XQAAttention: decode, bfloat16 over float8_e4m3fn",
    "XQAAttention: decode, float16 over int8",
    "XQAAttention: splits inside a window, float16",
    "XQAAttention: trees of 40 and 64, float16",
    "XQAAttention: a packed query, float16",
    "MLAPrefill: a chunk of the context, float16",
    "MLAPrefill: all float8_e4m3fn",
    "MLADecode: decode, float16",
    "ReshapeAndCache: aligned, float16",
    "ReshapeAndCache: packed, bfloat16 over float8_e4m3fn",
    "MergeAttention: size 128, bfloat16",
    "CausalConv1d: mixed step, float16",
    "GatedLinearAttention: mixed step, float16",
    "GatedLinearAttention: Mamba-2",
    "AttentionLayer: mixed step with norms, float16",
    "SharedCacheLayer: mixed step with norms, float16",
    "HybridLatentLayer: decode",
    "HybridLatentLayer: mixed step",
    "WeightMatMul: Q, K and V of two types, bfloat16",
    "ExpertMatMul: decode, split",
    "WeightRows: int8, float16",
]
CHOSEN_CASES = {name: (CASES | LAYER_CASES | MATMUL_CASES)[name] for name in CHOSEN}


def engine_cases(gpu: OnGpu) -> BoundCases:
    kvplug.trt.register()
    # TensorRT has no fp8 tensors on a card without fp8 instructions, though our kernels do.
    names = [name for name in CHOSEN if "float8" not in name or driver.device_facts(gpu.ordinal).architecture >= 89]
    cases = bind_cases({f"TensorRT: {name}": CHOSEN_CASES[name] for name in names}, replace(gpu, execute=run_on_engine))
    return cases | {"TensorRT: a step does not copy the cache pool": partial(step_in_place, gpu)}


def run_on_engine(
    op: Op, read: Sequence[DeviceView], written: Sequence[DeviceView], attributes: Mapping[str, Any]
) -> None:
    """Run one op as a TensorRT engine of its own."""
    inputs = {tensor.name: view for tensor, view in zip(op.inputs, read, strict=False)}
    model = one_node_model(op.name, inputs, **attributes)
    for output, view in zip(model.graph.output, written, strict=True):
        output.CopyFrom(value_info(output.name, view.dtype, view.shape))
    context = Context(Engine(build_engine(model.SerializeToString(), [])), 0)
    context.bind(inputs | {output.name: view for output, view in zip(model.graph.output, written, strict=True)})
    context.run()


def step_in_place(gpu: OnGpu, alias_caches: bool = False) -> None:
    """Check that an engine of one fused layer updates its caches in place.

    A copy would either reach the plugin at another address than the pool's, or need activations as large as a cache.
    """
    inputs = attention_inputs([40, 9], heads=(8, 2), sizes=(64, 64), dtype=FLOAT16)
    new = write_inputs(2, sizes=(64, 64), dtype=FLOAT16)
    blocks = inputs["block_table"][[0, 1], [2, 0]]
    inputs |= {"key": new["key"], "value": new["value"], "slot_mapping": blocks * 16 + 8}
    caches = ["key_cache", "value_cache"]
    max_blocks = 2**17
    writes = ["key", "key_cache", "slot_mapping", "value", "value_cache"]
    reads = ["query", "key_cache.out", "value_cache.out", "block_table", "seq_lens", "cu_seqlens_q"]
    nodes = [
        helper.make_node("ReshapeAndCache", writes, reads[1:3], domain=DOMAIN),
        helper.make_node("XQAAttention", reads, ["output"], domain=DOMAIN),
    ]
    shapes = {name: ("blocks", *array.shape[1:]) if name in caches else array.shape for name, array in inputs.items()}
    results = {"output": shapes["query"]} | {f"{name}.out": shapes[name] for name in caches}
    graph = helper.make_graph(
        nodes,
        "step",
        [value_info(name, array.dtype, shapes[name]) for name, array in inputs.items()],
        [value_info(name, FLOAT16, shape) for name, shape in results.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, OPSET)])
    block = inputs["key_cache"][0]
    shape_range = ShapeRange((1, *block.shape), inputs["key_cache"].shape, (max_blocks, *block.shape))
    profile = dict.fromkeys(caches, shape_range)
    engine = Engine(build_engine(model.SerializeToString(), [profile], alias_caches=alias_caches, fuse=True))
    views = {name: uploaded(array) for name, array in inputs.items()}
    views |= {"output": empty(inputs["query"].shape, FLOAT16)} | {f"{name}.out": views[name] for name in caches}
    context = Context(engine, 0)
    context.bind(views)
    with updating_in_place(views[name] for name in caches):
        context.run()
    outputs = {name: views[name].download() for name in results}

    if (activations := engine.native.device_memory_size_v2) >= max_blocks * block.nbytes // 2:
        raise Mismatch(f"the engine wants {activations} bytes of activations, which is room for much of a cache")
    written = reference("ReshapeAndCache", {name: inputs[name] for name in writes})
    assert_same([outputs[name] for name in reads[1:3]], written)
    read = {name.removesuffix(".out"): (inputs | outputs)[name] for name in reads}
    assert_close([outputs["output"]], reference("XQAAttention", read), allowance_for(gpu, "XQAAttention", read, {}))
