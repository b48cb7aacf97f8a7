"""What the fusions of a model's layers share: its shapes, and the schedules and tables that are made only once."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.errors import KvplugError
from kvplug.graph.passes.attention_layers.origins import Origins, specs_of_a_step
from kvplug.graph.passes.attention_layers.rotation import Table
from kvplug.graph.toolkit import FLOAT, Builder, present, replace_value
from kvplug.ops import DOMAIN, REGISTRY
from kvplug.ops.checks import check_call
from kvplug.ops.fused import FUSED_OPS
from kvplug.ops.schema import FUSED_DOMAIN, Call, TensorSpec


class Fuser:
    def __init__(self, model: ir.Model, writes: Sequence[ir.Node]) -> None:
        self.op = Builder(model.graph)
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._positions = {node: position for position, node in enumerate(model.graph)}
        slots = [value for write in writes for value in present(write.inputs[2:3])]
        axes = {dim.value for value in slots for dim in value.shape or () if not isinstance(dim, int)}
        self._specs = specs_of_a_step(model, filter(None, axes))
        self.schedule = cache(self._schedule)
        self.table = cache(self._table)

    def origins(self, call: Call) -> Origins:
        return Origins(self._specs, activation_type(call))

    def call_of(self, node: ir.Node) -> Call | None:
        """Check a stored node. Return None if it is of a later version, or its sizes are unknown or wrong."""
        op = REGISTRY.get((node.op_type, 1))
        specs = [self._specs.get(value.name or "") if value is not None else None for value in node.inputs]
        given = {name: item.value for name, item in node.attributes.items()}
        if node.domain != DOMAIN or op is None or None in specs or given.get("plugin_version", "1") != "1":
            return None
        try:
            call = check_call(op, [TensorSpec(spec.dtype.numpy(), spec.shape) for spec in specs if spec], given)
        except (KvplugError, TypeError):  # the second for a type that NumPy lacks
            return None
        step_sizes = {"batch", "table_width", "num_blocks", "block_size", "words"}
        is_known = call.sizes.keys() - step_sizes <= call.known_sizes.keys()
        return call if is_known and len(node.outputs) == len(call.outputs) else None

    def readers(self, write: ir.Node) -> list[ir.Node]:
        """Return the nodes that read the written caches, in order. One that is in a subgraph comes first."""
        return sorted({node for cache in write.outputs for node in cache.consumers()}, key=self._position)

    def can_merge(self, nodes: Sequence[ir.Node]) -> bool:
        """Return whether the nodes can become one at the place of the last, because nothing before that reads them."""
        outside = {reader for node in nodes for value in node.outputs for reader in value.consumers()} - {*nodes}
        return all(self._position(reader) > max(map(self._position, nodes)) for reader in outside)

    def step_inputs(self, slot_mapping: ir.Value, seq_lens: ir.Value, cu_seqlens_q: ir.Value) -> tuple[ir.Value, ...]:
        """Return AttentionSchedule's first inputs. A graph without `logit_rows` counts as wanting one a sequence."""
        return slot_mapping, self._inputs.get("logit_rows", seq_lens), seq_lens, cu_seqlens_q

    def node(self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Sequence[ir.Value]:
        given = {key: value for key, value in attributes.items() if value is not None}
        outputs = len(FUSED_OPS[name].outputs)
        return self.op.many(f"{FUSED_DOMAIN}.{name}", outputs, *inputs, plugin_namespace=DOMAIN, **given)

    def replace(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
        for before, after in zip(old, new, strict=True):
            after.type = before.type
            after.shape = before.shape
            self._specs[after.name or ""] = self._specs[before.name or ""]
            replace_value(before, after)

    def _position(self, node: ir.Node) -> int:
        return self._positions.get(node, -1)

    def _schedule(self, *inputs: ir.Value, **attributes: int) -> ir.Value:
        (schedule,) = self.node("AttentionSchedule", inputs, attributes)
        schedule.type = ir.TensorType(ir.DataType.INT32)
        return schedule

    def _table(self, table: Table) -> ir.Value:
        value = self.op("Reshape", table.leaf, [-1, table.width])
        if table.columns != tuple(range(table.width)):
            value = self.op("Gather", value, table.columns, axis=1)
        value = self.op.cast(value, FLOAT, table.dtype)
        return value if min(table.signs) > 0 else self.op("Mul", value, np.array(table.signs, np.float32))


def activation_type(call: Call) -> ir.DataType:
    return ir.DataType.from_numpy(next(iter(call.inputs.values())).dtype)
