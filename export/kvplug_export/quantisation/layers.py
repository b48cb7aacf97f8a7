"""Cutting a model's graph into layers, and running one at a time in float32 on weights that the caller supplies."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import caches, matmul_weight, present
from kvplug.model.spec import ModelSpec, cache_output
from kvplug.ops import DOMAIN
from kvplug.ort.binding import run_bound
from kvplug.ort.session import CPU_PROVIDER, open_session, quiet_options, register, translate_errors
from kvplug_export.quantisation.selection import computed_from_tokens, values_read_by
from kvplug_export.threads import session_threads


@dataclass(frozen=True)
class Layer:
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]  # what earlier layers computed from the tokens, for this one or a later one
    outputs: Sequence[ir.Value]  # the same, for the next layer
    hidden: Sequence[ir.Value]  # those outputs that it computes from the tokens' values: the residual stream


def cut_into_layers(model: ir.Model, spec: ModelSpec) -> list[Layer]:
    """Cut the graph between the layers' states, where the fewest activations cross. The LM head is left out."""
    nodes = list(model.graph)
    activations = computed_from_tokens(model.graph, by_shape=False) - caches(model)
    last_use = {value: index for index, node in enumerate(nodes) for value in values_read_by(node)}
    # The cut at `i` is before node `i`.
    spans = {
        value: range(index + 1, last_use.get(value, 0) + 1)
        for index, node in enumerate(nodes)
        for value in node.outputs
    }
    crossing = np.zeros(len(nodes) + 1, int)
    for value in activations & spans.keys():
        crossing[spans[value].start : spans[value].stop] += 1

    matmuls = [index for index, node in enumerate(nodes) if matmul_weight(node)]
    cuts = [0]
    for previous, following in pairwise([*_first_uses_of_states(nodes, spec), matmuls[-1]]):
        narrowest = previous + 1 + _lowest(crossing[previous + 1 : following + 1])
        # The last such place, or rather the first that has the same matmuls before it: that is before any norm.
        last_matmul = max((index for index in matmuls if index < narrowest[-1]), default=0)
        cuts.append(int(narrowest[narrowest > last_matmul][0]))

    # Anything else, such as the rotary angles, is computed again by each layer that needs it.
    carried = computed_from_tokens(model.graph, by_shape=True)
    live = {cut: [value for value, span in spans.items() if cut in span and value in carried] for cut in cuts}
    return [
        Layer(
            nodes[start:stop],
            live[start],
            live[stop],
            [value for value in live[stop] if value in activations and value not in live[start]],
        )
        for start, stop in pairwise(cuts)
    ]


def _first_uses_of_states(nodes: Sequence[ir.Node], spec: ModelSpec) -> list[int]:
    """Return the index of the node with which each layer first uses a state: its own, or an earlier layer's cache."""
    layer_of = {state.name: state.layer for state in spec.all_states}
    written = {cache_output(name) for name in layer_of}
    firsts: dict[int, int] = {}
    readers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for name in (value.name for value in present(node.inputs) if node.domain == DOMAIN):
            if name in layer_of:
                firsts.setdefault(layer_of[name], index)
            elif name in written:
                readers[name, node.op_type].append(index)
    return sorted({*firsts.values(), *(index for indexes in readers.values() for index in indexes[1:])})


def _lowest(counts: Array) -> Array:
    return np.flatnonzero(counts == counts.min())


class LayerSession:
    """Runs a layer on one step. Values go in and come out by name."""

    def __init__(
        self, model: ir.Model, file: Path, layer: Layer, observed: Collection[ir.Value], example: Mapping[str, Array]
    ) -> None:
        """Also return the `observed` values. `example` has the layer's inputs, and `file` is beside the weights."""
        for value in layer.inputs:
            value.type = ir.TensorType(ir.DataType.from_numpy(example[str(value.name)].dtype))
        inputs = dict.fromkeys([*model.graph.inputs, *layer.inputs])
        outputs = [value for value in dict.fromkeys([*layer.outputs, *observed]) if value not in inputs]
        graph = ir.convenience.extract(model.graph, list(inputs), outputs)
        graph.inputs[:] = [value for value in graph.inputs if value.uses()]
        self._inputs = [str(value.name) for value in graph.inputs]
        options = quiet_options(session_threads())
        register(options)
        proto = ir.to_proto(ir.Model(graph, ir_version=model.ir_version))
        self._session = open_session(file, options, CPU_PROVIDER, proto.SerializeToString())

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Return `values` with the layer's outputs added."""
        with translate_errors("The model failed on the calibration text"):
            return {**values, **run_bound(self._session, {name: values[name] for name in self._inputs}, {})}
