"""Faults planted in a model folder, with its manifest made to agree, so that only the logits can show them."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit import matmul_weight
from kvplug.model.folder import MODEL, read_manifest
from kvplug_export.io.onnx_files import load_model, node_attributes, save_in_folder


def reseal(folder):
    """Make the checksums and the listed attributes those of the files as they are now."""
    manifest = replace(read_manifest(folder), node_attributes=node_attributes(load_model(folder / MODEL)))
    manifest.with_checksums(folder).write(folder)
    return folder


@contextmanager
def changed_copy(folder, copy):
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(f"{MODEL}*"), dirs_exist_ok=True)
    yield (model := load_model(folder / MODEL)).graph
    save_in_folder(model, copy)
    reseal(copy)


def planted(fault, folder, copy):
    with changed_copy(folder, copy) as graph:
        fault(graph)
    return copy


def change(value, function):
    array = value.const_value.numpy()
    value.const_value = ir.tensor(np.asarray(function(array.copy())).astype(array.dtype), name=value.name)


def attentions(graph):
    return [node for node in graph if node.op_type == "XQAAttention"]


def factor_of(product):
    """The weights, or the scales of quantised ones."""
    weight = matmul_weight(product)
    return weight.scales or weight.data


def zeroed_layer(graph, layer=-1):
    """Its attention's output projection."""
    node = attentions(graph)[layer]
    while node.op_type != "MatMul":
        node = next(reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape")
    change(factor_of(node), np.zeros_like)


def zeroed_weights(graph):
    for value in graph.initializers.values():
        if value.const_value.nbytes > 1024:
            change(value, np.zeros_like)


def expert_stacks(graph):
    return [factor_of(node) for node in graph if (weight := matmul_weight(node)) and len(weight.shape) == 3]


def zeroed_expert(graph, stack=-1, expert=0):
    factor = expert_stacks(graph)[stack]
    change(factor, lambda weights: weights * (np.arange(len(weights)) != expert)[:, None, None])


def wrong_rope_theta(graph, theta=1e4):
    """A tenth of what it was."""
    waiting = [next(node for node in graph if node.op_type == "Cos").inputs[0]]
    while not ((value := waiting.pop(0)).is_initializer() and value.dtype.is_floating_point()):
        waiting += value.producer().inputs if value.producer() else ()
    change(value, lambda frequencies: frequencies ** (1 - 1 / np.log10(theta)))


def window_off_by_one(graph):
    node = attentions(graph)[-1]
    node.attributes.add(ir.AttrInt64("window", node.attributes["window"].value + 1))


def added_window(graph, size):
    for node in attentions(graph):
        node.attributes.add(ir.AttrInt64("window", size))


def swapped_cache_scales(graph, layer=-1, name="v_scales"):
    """Those of the two heads that differ most, where attention reads the cache. Others may be nearly equal."""
    node = attentions(graph)[layer]
    scales = np.array(node.attributes[name].value)
    pair = [scales.argmin(), scales.argmax()]
    scales[pair] = scales[pair[::-1]]
    node.attributes.add(ir.AttrFloat32s(name, scales.tolist()))


def swapped_weight_scales(graph):
    """Those of the first two products of equal shape, the first layer's keys and values."""
    scales = [weight.scales for weight in map(matmul_weight, graph) if weight and weight.scales]
    first, second = next((a, b) for at, a in enumerate(scales) for b in scales[at + 1 : at + 2] if a.shape == b.shape)
    arrays = first.const_value.numpy(), second.const_value.numpy()
    change(first, lambda _: arrays[1])
    change(second, lambda _: arrays[0])
