"""A loaded engine, and its execution contexts."""

from collections.abc import Mapping
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.graphs import Stream
from kvplug.cuda.memory import NOWHERE, DeviceView, empty, uploaded
from kvplug.dtypes import INT8, Array
from kvplug.errors import KvplugError
from kvplug.model.spec import Shape, cache_output
from kvplug.trt.library import failure, forget_causes, is_rtx, logger, numpy_type, product, tensorrt
from kvplug.trt.registry import register
from kvplug.trt.shapes import ShapeRange

REBUILD = (
    "An engine loads only in the version of TensorRT, and on the kind of card, that built it, and needs all its "
    "plugins registered. Build it again with `kvplug build`."
)


class Engine:
    """A deserialised engine. It belongs to the device that is current when it is loaded."""

    def __init__(self, serialised: bytes, what: str = "the engine") -> None:
        trt = tensorrt()
        self.ordinal = driver.default_device()
        if not is_rtx():
            register()
        with driver.on_device(self.ordinal):
            forget_causes()
            self._runtime = trt.Runtime(logger())
            self.native = engine = self._runtime.deserialize_cuda_engine(serialised)
        if engine is None:
            raise failure(f"{product()} cannot load {what}", REBUILD)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.name = str(engine.name)
        self.types = {name: numpy_type(engine.get_tensor_dtype(name)) for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.profiles = [
            {name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, index))) for name in self.inputs}
            for index in range(engine.num_optimization_profiles)
        ]

    def profile_for(self, shapes: Mapping[str, Shape]) -> int:
        for index, profile in enumerate(self.profiles):
            if all(ranges.holds(shapes[name]) for name, ranges in profile.items()):
                return index
        name, ranges = next(
            (name, ranges) for name, ranges in self.profiles[0].items() if not ranges.holds(shapes[name])
        )
        raise KvplugError(
            f"{name} has shape {list(shapes[name])}, but the engine takes from {list(ranges.min)} to "
            f"{list(ranges.max)}. Build it again with limits that hold this."
        )

    def activations(self) -> DeviceView:
        """Allocate the engine's scratch memory. Contexts that never run at the same time can share it."""
        return empty((self.native.device_memory_size_v2,), INT8)

    def run(self, inputs: Mapping[str, Array], in_place: bool = True) -> dict[str, Array]:
        """Run once on host arrays. With `in_place`, an output named `X.out` is bound to the input `X`."""
        with driver.on_device(self.ordinal):
            views = {name: uploaded(inputs[name]) for name in self.inputs}
            context = Context(self, self.profile_for({name: view.shape for name, view in views.items()}))
            context.bind(views)
            updated = {cache_output(name): view for name, view in views.items() if in_place}
            outputs = {name: updated.get(name) or empty(context.shape(name), self.types[name]) for name in self.outputs}
            context.bind(outputs)
            context.run()
            return {name: view.download() for name, view in outputs.items()}


class Context:
    """An execution context for one profile, and one thread at a time. It keeps the arrays that it is bound to alive."""

    def __init__(self, engine: Engine, profile: int, activations: DeviceView | None = None, stream: int = 0) -> None:
        self._engine = engine
        self._activations = activations or engine.activations()
        self._bound: dict[str, DeviceView] = {}
        forget_causes()
        strategy = tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        self._native: Any = engine.native.create_execution_context(strategy)
        if self._native is None:
            raise failure(f"{product()} cannot create an execution context")
        try:
            self._native.set_optimization_profile_async(profile, stream)
        except RuntimeError as error:
            raise failure(f"{product()} cannot select the engine's profile {profile}") from error
        self._native.set_device_memory(self._activations.address, self._activations.nbytes)

    def bind(self, views: Mapping[str, DeviceView]) -> None:
        """Set the tensors' shapes and addresses.

        Only changes are passed on, since each makes every plugin look again.
        """
        for name, view in views.items():
            before = self._bound.pop(name, None)
            if view.dtype != self._engine.types[name]:
                raise KvplugError(f"{name} is {view.dtype}, but the engine takes {self._engine.types[name]}.")
            reshaped = name in self._engine.profiles[0] and not (before and before.shape == view.shape)
            if reshaped and not self._native.set_input_shape(name, view.shape):
                raise failure(f"The engine does not take {name} of shape {list(view.shape)}")
            moved = not (before and before.address == view.address)
            if moved and not self._native.set_tensor_address(name, view.address or NOWHERE):
                raise failure(f"The engine does not take {name} at {view.address:#x}")
            self._bound[name] = view

    def shape(self, output: str) -> Shape:
        shape = self._native.get_tensor_shape(output)
        # TensorRT marks inputs that contradict each other with a rank of -1.
        if shape.__len__() < 0 or any(size < 0 for size in shape):
            raise failure(f"The shape of {output} does not follow from those of the inputs")
        return tuple(shape)

    def enqueue(self, stream: int) -> None:
        forget_causes()
        if not self._native.execute_async_v3(stream):
            raise failure("The engine failed")

    def run(self) -> None:
        """Run after the default stream's work, and wait. TensorRT warns of an enqueue on that stream itself."""
        stream = Stream()
        driver.call("cuStreamSynchronize", 0)
        self.enqueue(stream.handle)
        driver.call("cuStreamSynchronize", stream.handle)
