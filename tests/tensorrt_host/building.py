"""The builder, and the parser."""

import pickle
import uuid
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

import tensorrt_host
from kvplug.cuda import driver
from tensorrt_host import life_cycle
from tensorrt_host.bindings import real
from tensorrt_host.contract import like
from tensorrt_host.graph import Graph
from tensorrt_host.life_cycle import Layer, Refused
from tensorrt_host.real_parser import parsed

TIMINGS = b"timings:"


@like(real.ParserError)
class ParserError:
    def __init__(self, message):
        self._message = message

    def desc(self):
        return self._message


@like(real.INetworkDefinition)
class Network:
    name = "Unnamed Network 0"


@like(real.OnnxParser)
class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, path):
        return self.parse(Path(path).read_bytes(), path)

    def parse(self, serialised, path=""):
        model, network = ir.from_proto(onnx.load_from_string(serialised)), self._network
        ir.external_data.set_base_dir(model.graph, Path(path).parent)
        for value in model.graph.initializers.values():
            # The real parser follows a link anywhere, and ONNX's own loaders do not.
            if isinstance(stored := value.const_value, ir.ExternalTensor):
                data = np.fromfile(stored.path, stored.dtype.numpy(), stored.size, offset=stored.offset or 0)
                value.const_value = ir.tensor(data.reshape(stored.shape.numpy()), name=stored.name)
        if any(output.dtype is None for output in model.graph.outputs):
            self._errors.append(ParserError("Failed to convert ONNX date type to TensorRT data type."))
            return False
        network._model = ir.to_proto(model)
        network._graph, network._plugins = Graph(network._model), {}
        try:
            for index in network._graph.plugin_nodes:
                if isinstance(found := parsed(_alone(network._graph.nodes[index])), str):
                    raise Refused(found)
                network._plugins[index] = found[:3], life_cycle.create(found[:3], found[3], real.TensorRTPhase.BUILD)
        except Refused as error:
            self._errors.append(ParserError(str(error)))
        return not self._errors


def _alone(node):
    """The fields do not depend on a node's tensors, so nodes with the same attributes are parsed once."""
    lone = helper.make_node(node.op_type, ["x"], ["y"], domain=node.domain)
    lone.attribute.extend(node.attribute)
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1])] for name in "xy")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(node.domain, 1)]
    return helper.make_model(helper.make_graph([lone], "node", x, y), opset_imports=opsets).SerializeToString()


@like(real.IOptimizationProfile)
class Profile:
    def __init__(self):
        self._ranges = {}

    def set_shape(self, name, *corners):
        assert np.all(np.diff(corners, axis=0) >= 0), f"{name}: {corners} are not in order"
        self._ranges[name] = corners


@like(real.ITimingCache)
class TimingCache:
    def __init__(self, content):
        self._content = content or TIMINGS

    def serialize(self):
        return memoryview(self._content)


@like(real.IBuilderConfig)
class Config:
    progress_monitor = None

    def __init__(self):
        self._profiles, self._flags, self._previews, self._timings = [], {real.BuilderFlag.TF32}, {}, None

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_preview_feature(self, feature, enable):
        self._previews[feature] = enable

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._ranges)
        return len(self._profiles) - 1

    def create_timing_cache(self, content):
        return TimingCache(content) if not content or content.startswith(TIMINGS) else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True

    def get_timing_cache(self):
        return self._timings


@like(real.Builder)
class Builder:
    def __init__(self, logger):
        assert driver.current_device() is not None
        self._logger = logger

    def create_network(self, flags):
        assert flags == 1 << int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return Network()

    def create_builder_config(self):
        return Config()

    def create_optimization_profile(self):
        return Profile()

    def build_serialized_network(self, network, config):
        try:
            return memoryview(pickle.dumps(_build(network, config)))
        except Refused as error:
            self._logger.log(real.ILogger.ERROR, str(error))
            return None


def _build(network, config):
    graph, monitor = network._graph, config.progress_monitor or Mock()
    multiplies = any(node.op_type in ("MatMul", "Gemm") for node in graph.nodes)
    assert not (multiplies and real.BuilderFlag.TF32 in config._flags), "NumPy would hide the loss of precision"
    profiles = [
        {name: (shape,) * 3 for name, shape in graph.shapes.items()} | each for each in config._profiles or [{}]
    ]
    layers = {index: Layer(identity) for index, (identity, _) in network._plugins.items()}
    plugins = {index: plugin.clone() for index, (_, plugin) in network._plugins.items()}
    network._plugins.clear()  # a clone must not need its original

    def outputs(index, inputs):
        layers[index].describe_outputs(plugins[index], inputs)
        return layers[index].blank_outputs(inputs)

    monitor.phase_start("Building engine", None, len(profiles))
    configured = {}
    for step, profile in enumerate(profiles):
        if unbound := [name for name, ranges in profile.items() if -1 in ranges[2]]:
            raise Refused(f"Dynamic input tensor {unbound[0]} is missing dimensions in profile {step}")
        shapes = [{name: ranges[corner] for name, ranges in profile.items()} for corner in range(3)]
        corners = [graph.dry_run(each, outputs) for each in shapes] if layers else []
        for index, layer in layers.items():
            node = graph.nodes[index]
            tensors = [[values[name] for name in (*node.input, *node.output)] for values in corners]
            configured[index] = layer.configure(plugins[index], tensors, len(node.input))
            if max(layer.aliases) >= 0 and not config._previews.get(real.PreviewFeature.ALIASED_PLUGIN_IO_10_03):
                raise Refused("A plugin has aliased tensors, but their preview feature is off")
        if not monitor.step_complete("Building engine", step):
            raise Refused("The build was cancelled")
    monitor.phase_finish("Building engine")
    if config._timings:
        config._timings._content += b"."

    token = uuid.uuid4()
    if tensorrt_host.kept is None:
        life_cycle.serialise(layers.values(), plugins.values())
    else:
        tensorrt_host.kept[token] = configured
    described = {"version": real.__version__, "name": network.name, "token": token}
    return described | {"model": network._model.SerializeToString(), "profiles": profiles, "layers": layers}
