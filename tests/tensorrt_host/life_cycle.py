"""The calls that TensorRT makes on a plugin, in its order."""

import gc
import sys
from dataclasses import dataclass, field

import numpy as np

from kvplug.trt.fields import field_data
from kvplug.trt.library import NUMPY_TYPES
from tensorrt_host.bindings import real

DATA_TYPES = {dtype: getattr(real.DataType, name) for name, dtype in NUMPY_TYPES.items()}
CORE, BUILD, RUNTIME = (getattr(real.PluginCapabilityType, name) for name in ("CORE", "BUILD", "RUNTIME"))


class Refused(Exception):
    """TensorRT would log this and fail. It never passes on a plugin's own exception."""


@dataclass(frozen=True)
class Expression:
    """A constant, or an input's index and axis. The real ones cannot be made from Python."""

    source: int | tuple[int, int]

    def value(self, shapes):
        return self.source if isinstance(self.source, int) else shapes[self.source[0]][self.source[1]]


@dataclass(frozen=True)
class Sum(Expression):
    def value(self, shapes):
        return sum(term.value(shapes) for term in self.source)


class DimsExprs(tuple):
    def __init__(self, expressions):
        assert isinstance(expressions, list | tuple)
        assert all(isinstance(expression, Expression) for expression in self)


class ExprBuilder:
    constant = Expression

    def operation(self, operation, first, second):
        assert operation == real.DimensionOperation.SUM
        assert isinstance(first, Expression) and isinstance(second, Expression)
        return Sum((first, second))


def descriptor(dtype, shape, layout=real.TensorFormat.LINEAR):
    described = real.PluginTensorDesc()
    described.type, described.dims, described.format = DATA_TYPES[dtype], real.Dims(shape), layout
    return described


def dynamic_descriptor(dtype, min_shape, opt_shape, max_shape, layout=real.TensorFormat.LINEAR):
    described = real.DynamicPluginTensorDesc()
    described.desc = descriptor(dtype, [a if a == b else -1 for a, b in zip(min_shape, max_shape, strict=True)], layout)
    described.min, described.opt, described.max = map(real.Dims, (min_shape, opt_shape, max_shape))
    return described


def ask(plugin, capability, method, *arguments):
    """The capability comes through the real C++ interface, which casts it."""
    interface = real.IPluginV3.get_capability_interface(plugin, capability)
    assert method in vars(type(interface)), f"the bindings need an override of {method}"
    try:
        return getattr(interface, method)(*arguments)
    except Exception as error:
        print(f"[ERROR] Exception thrown from {method}() {error!r}", file=sys.stderr)
        raise Refused(f"Plugin {interface.plugin_name} failed in {method}") from error


def create(identity, fields, phase):
    """The fields' memory is spoilt afterwards, as TensorRT frees it."""
    if not (creator := real.get_plugin_registry().get_creator(*identity)):
        raise Refused(f"Cannot find plugin: {identity[0]}, version: {identity[1]}, namespace: {identity[2]}")
    parts = [(name, np.array(data), getattr(real.PluginFieldType, kind)) for name, data, kind in fields]
    collection = real.PluginFieldCollection([real.PluginField(*part) for part in parts])
    if not (plugin := real.IPluginCreatorV3One.create_plugin(creator, identity[0], collection, phase)):
        raise Refused(f"Could not create the plugin {identity[0]}")
    for _, data, _ in parts:
        data[:] = 101
    core = real.IPluginV3.get_capability_interface(plugin, CORE)
    assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == tuple(identity)
    return plugin


@dataclass
class Layer:
    """What an engine keeps of a plugin."""

    identity: tuple[str, str, str]
    output_types: list = field(default_factory=list)
    output_shapes: list = field(default_factory=list)
    workspace_bytes: int = 0
    aliases: list = field(default_factory=list)
    fields: list = field(default_factory=list)

    def describe_outputs(self, plugin, inputs):
        count = real.IPluginV3.get_capability_interface(plugin, BUILD).num_outputs
        types = ask(plugin, BUILD, "get_output_data_types", [DATA_TYPES[array.dtype] for array in inputs])
        shapes = [DimsExprs([Expression((i, axis)) for axis in range(array.ndim)]) for i, array in enumerate(inputs)]
        self.output_shapes = ask(plugin, BUILD, "get_output_shapes", shapes, [], ExprBuilder())
        assert all(isinstance(shape, DimsExprs) for shape in self.output_shapes)
        assert len(types) == len(self.output_shapes) == count
        self.output_types = [NUMPY_TYPES[kind.name] for kind in types]

    def blank_outputs(self, inputs):
        shapes = [[extent.value([array.shape for array in inputs]) for extent in dims] for dims in self.output_shapes]
        return [blank(shape, dtype) for shape, dtype in zip(shapes, self.output_types, strict=True)]

    def configure(self, plugin, corners, count):
        """For one profile. `corners` has the inputs and outputs at its min, opt and max shapes."""
        plugin = plugin.clone()
        tensors = [(arrays[0].dtype, *(array.shape for array in arrays)) for arrays in zip(*corners, strict=True)]
        junk = dynamic_descriptor(np.dtype(bool), (), (), (), real.TensorFormat.CHW32)
        described = [dynamic_descriptor(*tensor) for tensor in tensors]
        for position, tensor in enumerate(tensors):
            before, after = described[:position], [junk] * (len(tensors) - position - 1)
            for other in (
                dynamic_descriptor(*tensor, real.TensorFormat.HWC8),
                dynamic_descriptor(np.dtype(bool), *tensor[1:]),
            ):
                assert (
                    ask(plugin, BUILD, "supports_format_combination", position, [*before, other, *after], count)
                    is False
                )
            if not ask(
                plugin, BUILD, "supports_format_combination", position, [*before, described[position], *after], count
            ):
                raise Refused(f"Could not find any supported formats for plugin {self.identity[0]}")
        sides = described[:count], described[count:]
        ask(plugin, BUILD, "configure_plugin", *sides)
        self.workspace_bytes = max(self.workspace_bytes, ask(plugin, BUILD, "get_workspace_size", *sides))
        self.aliases = [ask(plugin, BUILD, "get_aliased_input", index) for index in range(len(sides[1]))]
        return plugin


def serialise(layers, plugins):
    collections = [ask(plugin, RUNTIME, "get_fields_to_serialize") for plugin in plugins]
    assert all(isinstance(collection, real.PluginFieldCollection_) for collection in collections)
    gc.collect(0)
    for layer, collection in zip(layers, collections, strict=True):
        layer.fields = [(each.name, field_data(each), each.type.name) for each in collection]


def destroy(plugins):
    for plugin in plugins:
        plugin.destroy()


def blank(shape, dtype):
    """It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)
