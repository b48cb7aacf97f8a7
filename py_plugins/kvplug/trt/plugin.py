"""One IPluginV3 and one creator for every op. Importing this imports TensorRT."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kvplug.cuda import driver
from kvplug.cuda.cubins import cubin
from kvplug.cuda.device import Device
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.plan import WORKSPACE, Kernel, Plan
from kvplug.cuda.plans import kernels_up_to, plan_call, planned
from kvplug.cuda.run import check_indices, checking_asked
from kvplug.errors import KvplugError
from kvplug.ops.checks import naming
from kvplug.ops.schema import CACHE, FUSED_DOMAIN, STATE, Call, Op, TensorSpec
from kvplug.trt import cache_guard, plugin_state, signature
from kvplug.trt.fields import Fields, read_fields
from kvplug.trt.library import data_type, numpy_type, reporting, tensorrt

if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = tensorrt()


class Build(NamedTuple):
    alias_caches: bool  # whether to declare a cache's output an alias of its input, which is a preview feature


_build: ContextVar[Build | None] = ContextVar("build", default=None)


@contextmanager
def building(alias_caches: bool) -> Iterator[None]:
    """Mark the plugins that are created in this block as the builder's."""
    token = _build.set(Build(alias_caches))
    try:
        yield
    finally:
        _build.reset(token)


@dataclass
class Node:
    """The state that a plugin shares with its clones. TensorRT may configure one of them and serialise another."""

    op: Op
    attributes: Mapping[str, Any]
    namespace: str
    version: str
    build: Build | None = None  # the one that the plugin was created for
    from_engine: bool = False
    device: Device | None = None
    kernels: set[Kernel] = field(default_factory=set)  # all that the profiles can reach
    saved_cubins: Mapping[Kernel, bytes] = field(default_factory=dict)  # those that came with the engine

    def cubins(self, kernels: set[Kernel]) -> dict[Kernel, bytes]:
        """Return the engine's own cubins if it has all of these kernels, and otherwise this release's.

        The two are never mixed, because the kernels of one plan pass data to each other in the workspace.
        """
        is_saved = kernels <= self.saved_cubins.keys()
        return {kernel: self.saved_cubins[kernel] if is_saved else cubin(kernel) for kernel in kernels}


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):
    def __init__(self, node: Node) -> None:
        for base in Plugin.__bases__:
            base.__init__(self)
        # When TensorRT deletes a plugin, its bindings drop a reference. Were that the last, they would delete it again.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.node = node
        self._outputs = node.op.outputs_with(node.attributes)
        self.plugin_name = node.op.name
        self.plugin_namespace = node.namespace
        self.plugin_version = node.version
        self.num_outputs = len(self._outputs)
        self._specs: tuple[TensorSpec, ...] = ()
        self._checked: Call | None = None
        self._plan: PreparedPlan | None = None
        self._cache_inputs = [i for i, tensor in enumerate(node.op.inputs) if tensor.group in (CACHE, STATE)]
        self._cache_outputs = [i for i, tensor in enumerate(self._outputs) if tensor.group in (CACHE, STATE)]

    def get_capability_interface(self, type: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self.node)

    def destroy(self) -> None:
        """Release all that the plugin holds. The object itself is never freed."""
        self.__dict__.clear()

    def attach_to_context(self, resource_context: Any) -> "Plugin":
        return self.clone()

    @reporting()
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        types = signature.output_types(self.node.op, self.node.attributes, [*map(numpy_type, input_types)])
        return [*map(data_type, types)]

    @reporting()
    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any) -> list[Any]:
        add = partial(expr_builder.operation, trt.DimensionOperation.SUM)
        shapes = signature.output_shapes(
            self.node.op, self.node.attributes, [*map(list, inputs)], expr_builder.constant, add
        )
        return [*map(trt.DimsExprs, shapes)]

    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        if in_out[pos].desc.format != trt.TensorFormat.LINEAR:
            return False
        tensors = [*self.node.op.inputs[:num_inputs], *self._outputs][: pos + 1]
        return signature.types_fit(tensors, [numpy_type(tensor.desc.type) for tensor in in_out[: pos + 1]])

    def get_aliased_input(self, output_index: int) -> int:
        updated = self._outputs[output_index].updates
        is_aliased = updated and self.node.build and self.node.build.alias_caches
        return [tensor.name for tensor in self.node.op.inputs].index(updated) if is_aliased else -1

    @reporting()
    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        largest = self._largest_call(inputs)
        self.node.kernels |= plan_call(self.node.op, largest, self._device()).kernels
        if any(tuple(tensor.min) != tuple(tensor.max) for tensor in inputs):
            self.node.kernels |= kernels_up_to(self.node.op, largest, self._device())

    @reporting()
    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return plan_call(self.node.op, self._largest_call(inputs), self._device()).workspace_bytes

    @reporting()
    def get_fields_to_serialize(self) -> Any:
        node = self.node
        state = plugin_state.pack(self._device(), frozenset(node.cubins(node.kernels).items()))
        self._fields = Fields(node.op, node.attributes, state)
        return self._fields.collection

    def set_tactic(self, tactic: int) -> None:
        """There is only the default one, but TensorRT's bindings insist on the method."""

    @reporting()
    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Plan for new shapes. TensorRT also calls this when only an address has changed."""
        node = self.node
        specs = tuple(TensorSpec(numpy_type(tensor.type), tuple(tensor.dims)) for tensor in inputs)
        if specs == self._specs:
            return
        # If the new shapes are refused, the old plan must not run.
        self._specs = ()
        self._plan = None
        call, plan = planned(node.op.name, specs, tuple(node.attributes.items()), self._device(), node.op.since_version)
        if node.build is not None and node.op.domain == FUSED_DOMAIN:
            # The builder may time a plugin on meaningless inputs. The kernels check indices, but trust a schedule.
            plan = Plan()
        with naming(node.op):
            if (found := _current_device().architecture) != (built := self._device().architecture):
                raise KvplugError(f"the engine was built for sm_{built}, but the card is sm_{found}. Build it again.")
            tensors = [*call.inputs, *(tensor.name for tensor in self._outputs), WORKSPACE]
            self._plan = PreparedPlan(plan, tensors, node.cubins(plan.kernels))
        self._specs = specs
        # Indices are not checked during a build, when the builder runs plugins on meaningless inputs.
        self._checked = call if node.from_engine and checking_asked() else None

    def enqueue(
        self, input_desc: Any, output_desc: Any, inputs: list[int], outputs: list[int], workspace: int, stream: int
    ) -> None:
        try:
            if self._plan is None:
                raise KvplugError("its shapes were refused.")
            if self._checked:
                check_indices(self.node.op, self._checked, inputs, stream)
            if (seen := cache_guard.seen.get()) is not None:
                seen.update(inputs[i] for i in self._cache_inputs if i < len(inputs))
                seen.update(outputs[i] for i in self._cache_outputs)
            self._plan.launch([*inputs, *outputs, workspace], stream)
        except KvplugError:
            # Entered only now, since a context manager costs as much as a launch.
            with reporting(), naming(self.node.op):
                raise

    def _largest_call(self, inputs: Sequence[Any]) -> Call:
        types = [numpy_type(tensor.desc.type) for tensor in inputs]
        ranges = [(tuple(tensor.min), tuple(tensor.max)) for tensor in inputs]
        return signature.largest_call(self.node.op, self.node.attributes, types, ranges)

    def _device(self) -> Device:
        """Return the GPU of the build, even when running on a larger one: the workspace is sized for it."""
        if self.node.device is None:
            self.node.device = _current_device()
        return self.node.device


class Creator(trt.IPluginCreatorV3One):
    def __init__(self, op: Op, namespace: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self._op = op
        self._fields = Fields(op, {attribute.name: () for attribute in op.attributes})  # names and types, no values
        self.name = op.name
        self.plugin_namespace = namespace
        self.plugin_version = str(op.since_version)
        self.field_names = self._fields.collection

    @reporting()
    def create_plugin(self, name: str, field_collection: Any, phase: Any) -> Plugin:
        with naming(self._op):
            attributes, state = read_fields(self._op, field_collection)
            node = Node(self._op, attributes, self.plugin_namespace, self.plugin_version, _build.get())
            if state:
                node.device, node.saved_cubins = plugin_state.unpack(state)
                node.kernels = set(node.saved_cubins)
                node.from_engine = True
        return Plugin(node)


def _current_device() -> Device:
    return driver.device_facts(driver.default_device())
