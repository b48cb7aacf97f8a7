"""Comparing the session that `create_session` fuses with one that runs the file as it is."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import CACHE_TYPES
from kvplug.model.step import Segment, completed, pack_step
from kvplug.ops.cpu import CPU_DOMAIN
from kvplug.ort import create_session
from kvplug.ort.binding import run_in_place
from kvplug.ort.cuda_session import create_cuda_session
from kvplug.ort.passes import for_cpu
from kvplug.ort.session import quiet_options

# Prompts of which some rows need logits, then a decode beside a chunk, then one token alone.
STEPS = [
    [Segment(range(3, 14), 0, [2], logits=3), Segment([40, 9], 0, [0])],
    [Segment([7], 11, [2]), Segment(range(20, 37), 2, [0, 1], logits=2)],
    [Segment([8], 12, [2])],
]


def session_nodes(folder):
    model = ir.from_proto(onnx.load(folder / MODEL, load_external_data=False))
    return onnx.load_from_string(for_cpu(model, fused=True, threads=1).model).graph.node


def has_norm(node, epsilon="epsilon"):
    return any(attribute.name == epsilon and attribute.f for attribute in node.attribute)


def fusions(folder):
    """Count the fused norms, rotary embeddings and QKV projections, and the early gathers of `logit_rows`."""
    nodes = session_nodes(folder)
    kinds = Counter(node.op_type for node in nodes)
    # A norm that several products share is inside each of them.
    inner_norms = {tuple(node.input[:2]) for node in nodes if node.domain == CPU_DOMAIN and has_norm(node)}
    inner_norms |= {node.output[0] for node in nodes if has_norm(node, "mlp_epsilon")}
    return {
        "norms": kinds["SimplifiedLayerNormalization"] + kinds["SkipSimplifiedLayerNormalization"] + len(inner_norms),
        "rotations": kinds["RotaryEmbedding"]
        + kinds["RotaryLinear"]
        + kinds["DecoderLayer"]
        + kinds["LastDecoderLayer"],
        "packed": sum(attribute.name == "num_heads" for node in nodes for attribute in node.attribute),
        "picks": sum(node.op_type == "Gather" and "logit_rows" in node.input for node in nodes)
        + 2 * kinds["LastDecoderLayer"],  # of its attention and of its residual
    }


def without_swiglu(model):
    """Spell out each SwiGLU of a serialised model as ONNX Runtime's schema defines it. Only CUDA has a kernel."""
    if not isinstance(model, bytes) or b"SwiGLU" not in model:
        return model
    proto = onnx.load_from_string(model)
    nodes = []
    for node in proto.graph.node:
        if node.op_type != "SwiGLU":
            nodes.append(node)
            continue
        gate, up, activated = (f"{node.output[0]}.{part}" for part in ("gate", "up", "activated"))
        (both,) = node.input
        (alpha,) = node.attribute
        assert alpha.name == "activation_alpha"
        nodes += [
            helper.make_node("Split", [both], [gate, up], axis=-1, num_outputs=2),
            helper.make_node("QuickGelu", [gate], [activated], domain=node.domain, alpha=alpha.f),
            helper.make_node("Mul", [activated, up], node.output),
        ]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return proto.SerializeToString()


def providers_of(model):
    """For the null device's process, which this file spares the import of torch."""
    return create_cuda_session(model, quiet_options()).get_providers()


def outputs(folder, fused):
    """Return the outputs of each step, including the caches."""
    options, manifest = quiet_options(threads=1), read_manifest(folder)
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = create_session(folder / MODEL, options)
    caches = {
        cache.name: np.zeros((3, 16, cache.kv_heads, cache.head_size), CACHE_TYPES[cache.dtype])
        for cache in manifest.caches
    }
    results = []
    for segments in STEPS:
        step = pack_step(segments, 16)
        inputs = completed(step, manifest.spec).inputs()
        results.append({name: array.astype(float) for name, array in run_in_place(session, inputs | caches).items()})
    return results


def assert_fusing_changes_nothing(folder, tolerance=2e-5):
    """`tolerance` is a share of each output's largest value."""
    for found, expected in zip(outputs(folder, fused=True), outputs(folder, fused=False), strict=True):
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            atol = tolerance * np.abs(np.nan_to_num(array)).max()
            np.testing.assert_allclose(found[name], array, rtol=0, atol=atol, err_msg=name, strict=True)
