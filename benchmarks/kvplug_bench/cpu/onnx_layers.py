"""A few ONNX nodes, repeated as the layers of one graph."""

from collections.abc import Callable, Mapping, Sequence

import onnx
from onnx import helper

from kvplug.dtypes import Array
from kvplug.ops import DOMAIN, OPSET
from kvplug.ort.binding import bind
from kvplug.ort.one_op import value_info
from kvplug.ort.session import CPU_PROVIDER, open_session, quiet_options, register

OPSETS = (("", 21), (DOMAIN, OPSET), ("com.microsoft", 1))


def layers_run(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Array],
    caches: Mapping[str, Array],
    outputs: Mapping[str, Array],
    threads: int,
) -> Callable[[], None]:
    """The layers share `inputs`. The other arrays have a first axis of layers, and cache `X` is updated as `X.out`."""
    layers = range(len(next(iter(caches.values()))))

    def each_layer(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {f"{name}:{layer}": array[layer] for name, array in arrays.items() for layer in layers}

    fed = {**inputs, **each_layer(caches)}
    written = each_layer({**outputs, **{f"{name}.out": array for name, array in caches.items()}})
    graph = helper.make_graph([], "bench", _described(fed), _described(written))
    for layer in layers:
        graph.node.extend(nodes)
        for node in graph.node[-len(nodes) :]:
            for names in (node.input, node.output):
                names[:] = [name if not name or name in inputs else f"{name}:{layer}" for name in names]
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS], ir_version=10)

    options = quiet_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, not between layers
    register(options)
    session = open_session(model.SerializeToString(), options, CPU_PROVIDER)
    binding = session.io_binding()
    bind(binding, fed, written)

    def run(_alive: object = (fed, written)) -> None:
        session.run_with_iobinding(binding)

    return run


def _described(arrays: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
    return [value_info(name, array.dtype, array.shape) for name, array in arrays.items()]
