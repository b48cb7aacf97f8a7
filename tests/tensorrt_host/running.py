"""The runtime, engines and contexts. All their work goes on the caller's stream, so a CUDA graph can capture it."""

import ctypes
import pickle
import weakref
from functools import partial
from itertools import groupby

import numpy as np
import onnx

import emulator
import tensorrt_host
from kvplug.cuda import driver
from kvplug.cuda.memory import empty
from kvplug.dtypes import INT8
from kvplug.memory import aligned_zeros
from tensorrt_host import life_cycle
from tensorrt_host.bindings import real
from tensorrt_host.contract import like
from tensorrt_host.graph import Graph
from tensorrt_host.life_cycle import DATA_TYPES, RUNTIME, Refused, ask, blank, descriptor

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@like(real.Runtime)
class Runtime:
    def __init__(self, logger):
        assert driver.current_device() is not None
        self._logger = logger

    def deserialize_cuda_engine(self, serialised):
        try:
            stored = pickle.loads(serialised)
            if stored["version"] != real.__version__:
                raise Refused(f"The engine plan file is not compatible with this version: got {stored['version']}")
            return Engine(stored, self._logger)
        except (Refused, pickle.UnpicklingError, EOFError) as error:
            self._logger.log(real.ILogger.ERROR, str(error))
            return None


@like(real.ICudaEngine)
class Engine:
    def __init__(self, stored, logger):
        self._stored, self._logger, self._layers = stored, logger, stored["layers"]
        self._graph = Graph(onnx.load_from_string(stored["model"]))
        self._names = self._graph.inputs + self._graph.outputs
        self._plugins = (tensorrt_host.kept or {}).get(stored["token"]) or {
            index: life_cycle.create(layer.identity, layer.fields, real.TensorRTPhase.RUNTIME)
            for index, layer in self._layers.items()
        }

    name = property(lambda self: self._stored["name"])
    num_io_tensors = property(lambda self: len(self._names))
    num_optimization_profiles = property(lambda self: len(self._stored["profiles"]))
    device_memory_size_v2 = property(
        lambda self: max((each.workspace_bytes for each in self._layers.values()), default=0)
    )

    def get_tensor_name(self, index):
        return self._names[index]

    def get_tensor_dtype(self, name):
        return DATA_TYPES[self._graph.types[name]]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._graph.inputs else real.TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name, profile):
        return [*map(real.Dims, self._stored["profiles"][profile][name])]

    def create_execution_context(self, strategy=None):
        context = Context(self)
        if strategy != real.ExecutionContextAllocationStrategy.USER_MANAGED:
            context._own_memory = empty((self.device_memory_size_v2,), INT8)
            context._memory = context._own_memory.address
        return context


@like(real.IExecutionContext)
class Context:
    def __init__(self, engine):
        self._engine, self._graph, self._profile = engine, engine._graph, 0
        self._plugins = {
            index: ask(each, RUNTIME, "attach_to_context", None) for index, each in engine._plugins.items()
        }
        self._shapes = {name: shape for name, shape in self._graph.shapes.items() if -1 not in shape}
        weakref.finalize(self, life_cycle.destroy, [*self._plugins.values()]).atexit = False
        self._addresses, self._memory, self._program, self._captured = {}, None, None, False
        self._tensors = None  # of a dry run at the current shapes

    def set_optimization_profile_async(self, profile, stream):
        self._change()
        assert profile < self._engine.num_optimization_profiles
        self._profile = profile
        return True

    def set_device_memory(self, address, size):
        assert size >= self._engine.device_memory_size_v2
        self._change()
        self._memory = address

    def set_input_shape(self, name, shape):
        least, _, most = self._engine._stored["profiles"][self._profile][name]
        if len(shape) != len(most) or not all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True)):
            return self._fail(f"Set dimension {shape} for tensor {name} does not satisfy any optimization profiles")
        self._change()
        self._shapes[name] = shape
        self._tensors = None
        return True

    def set_tensor_address(self, name, address):
        assert name in self._engine._names
        assert address, "TensorRT takes no null address, even for an empty tensor"
        self._change()
        self._addresses[name] = address
        return address % 256 == 0 or self._fail(f"The address of {name} is not aligned to 256 bytes")

    def get_tensor_address(self, name):
        return self._addresses[name]

    def get_tensor_shape(self, name):
        return real.Dims(self._dry_run()[name].shape)

    def execute_async_v3(self, stream):
        assert self._memory is not None
        assert set(self._addresses) == set(self._engine._names)
        capturing = bool(driver.call("cuStreamIsCapturing", stream))
        assert self._program or not capturing, "the first run after a change cannot be captured"
        self._captured |= capturing
        try:
            self._program = self._program or self._prepare()
            for work in self._program:
                work(stream)
        except Refused as error:
            return self._fail(str(error))
        return True

    def _change(self):
        assert not self._captured, "a captured graph still depends on this context's state"
        self._program = None

    def _fail(self, message):
        self._engine._logger.log(real.ILogger.ERROR, message)
        return False

    def _dry_run(self):
        if self._tensors is None:
            layers = self._engine._layers
            values = self._graph.dry_run(self._shapes, lambda index, inputs: layers[index].blank_outputs(inputs))
            self._tensors = {name: blank(array.shape, array.dtype) for name, array in values.items()}
        return self._tensors

    def _prepare(self):
        """Plugins get the caller's own addresses where they touch an input or an output, and otherwise a mirror's."""
        graph, blanks, mirrors, values = self._graph, self._dry_run(), {}, dict(self._graph.weights)
        plugin_nodes = [graph.nodes[index] for index in graph.plugin_nodes]
        on_device = {*graph.inputs, *(name for node in plugin_nodes for name in node.output)}
        wanted = {*graph.outputs, *(name for node in plugin_nodes for name in node.input)}

        def mirror(name):
            if name not in mirrors:
                mirrors[name] = Mirror(values.get(name, blanks[name]))
            return mirrors[name]

        def compute(indices, fetched, sent):
            values.update({name: mirror(name).array for name in fetched})
            for index in indices:
                graph.compute(index, values)
            for name in sent:
                mirror(name).array[...] = values[name]

        program = []
        for is_plugin, run in groupby(range(len(graph.nodes)), graph.plugin_nodes.__contains__):
            indices = list(run)
            if is_plugin:
                program += [self._plugin_work(index, blanks, mirror) for index in indices]
                continue
            fetched = {name for index in indices for name in graph.nodes[index].input} & on_device
            sent = {name for index in indices for name in graph.nodes[index].output} & wanted
            bound = {name: (mirror(name), self._addresses.get(name)) for name in fetched | sent}
            program += [partial(bound[name][0].fetch, bound[name][1]) for name in fetched if bound[name][1]]
            program.append(partial(_on_host, HostFunction(lambda _, work=(indices, fetched, sent): compute(*work))))
            program += [partial(bound[name][0].send, bound[name][1]) for name in sent if bound[name][1]]
        return program

    def _plugin_work(self, index, blanks, mirror):
        node, plugin = self._graph.nodes[index], self._plugins[index]
        sides = [
            [descriptor(blanks[name].dtype, blanks[name].shape) for name in side] for side in (node.input, node.output)
        ]
        mirrors = {name: mirror(name) for name in (*node.input, *node.output) if name not in self._addresses}
        addresses = self._addresses | {name: each.address for name, each in mirrors.items()}
        pointers = [[addresses[name] for name in side] for side in (node.input, node.output)]
        ask(plugin, RUNTIME, "set_tactic", 0)
        ask(plugin, RUNTIME, "on_shape_change", *sides)
        return lambda stream, _kept=mirrors: ask(plugin, RUNTIME, "enqueue", *sides, *pointers, self._memory, stream)


class Mirror:
    """Host memory that the emulated device can reach."""

    def __init__(self, like):
        self.array = aligned_zeros(like.shape, like.dtype)
        self.array[...], self.address = like, self.array.ctypes.data
        if self.array.nbytes:
            driver.call("cuMemHostRegister", self.address, self.array.nbytes, 0)
            weakref.finalize(self, _unregister, self.array).atexit = False

    def fetch(self, source, stream):
        driver.call("cuMemcpyDtoDAsync", self.address, source, self.array.nbytes, stream)

    def send(self, target, stream):
        driver.call("cuMemcpyDtoDAsync", target, self.address, self.array.nbytes, stream)


def _unregister(array: np.ndarray):
    with driver.on_device(0):
        driver.call("cuMemHostUnregister", array.ctypes.data)


def _on_host(function, stream):
    address = ctypes.c_void_p()
    emulator.load().cuGetProcAddress_v2(b"cuLaunchHostFunc", ctypes.byref(address), 13000, ctypes.c_uint64(0), None)
    launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, HostFunction, ctypes.c_void_p)(address.value)
    assert launch(stream, function, None) == 0
