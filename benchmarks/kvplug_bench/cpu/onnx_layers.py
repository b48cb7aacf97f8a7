"""A few ONNX nodes, repeated as the layers of one graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from kvplug.dtypes import Array
from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN, OPSET
from kvplug.ort.binding import bind
from kvplug.ort.one_op import value_info
from kvplug.ort.session import quiet_options, register, stock_session
from kvplug_bench.harness import Implementation

OPSETS = (("", 21), (DOMAIN, OPSET), ("com.microsoft", 1))


def onnx_layers(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Array],
    caches: Mapping[str, Array],
    threads: int,
    output_like: str | None = None,
) -> Implementation:
    """Return an implementation that runs the nodes once for each index of the caches' first axis.

    The layers share `inputs`, and cache `X` is updated as `X.out`. If the nodes write `output`, it has the shape and
    the type of the input that `output_like` names.
    """
    layers = len(next(iter(caches.values())))
    outputs = {f"{name}.out": cache for name, cache in caches.items()}
    if output_like:
        outputs["output"] = aligned_zeros((layers, *inputs[output_like].shape), inputs[output_like].dtype)

    def each_layer(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {f"{name}:{layer}": array[layer] for name, array in arrays.items() for layer in range(layers)}

    fed = {**inputs, **each_layer(caches)}
    written = each_layer(outputs)
    graph = helper.make_graph([], "bench", _described(fed), _described(written))
    for layer in range(layers):
        graph.node.extend(nodes)
        for node in graph.node[-len(nodes) :]:
            for names in (node.input, node.output):
                names[:] = [name if not name or name in inputs else f"{name}:{layer}" for name in names]
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS], ir_version=10)

    options = session_options(threads)
    register(options)
    run = bound_run(stock_session(model.SerializeToString(), options), fed, written)
    return Implementation(run, lambda: outputs["output"][-1] if output_like else np.empty(0), layers)


def session_options(threads: int) -> Any:
    """Return the options of a session whose threads spin between layers, but not through another session's run."""
    options = quiet_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def bound_run(session: Any, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
    """Return a function that runs the session on the arrays' own memory, and keeps them alive."""
    binding = session.io_binding()
    bind(binding, inputs, outputs)

    def run(_alive: object = (inputs, outputs)) -> None:
        session.run_with_iobinding(binding)

    return run


def _described(arrays: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
    return [value_info(name, array.dtype, array.shape) for name, array in arrays.items()]
