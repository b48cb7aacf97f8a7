"""One layer's attention, whatever form it was found in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from kvplug.graph.toolkit import Builder
from kvplug_export.rewriting.analysis import Cache

# Given the builder and position_ids, it returns the step's queries, keys and values, each [tokens, heads, size].
Operands = Callable[[Builder, ir.Value], Sequence[ir.Value]]


@dataclass(frozen=True)
class LayerReport:
    """What was found, and the attributes of the XQAAttention that it became."""

    node: str
    found: str
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    sinks: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Layer:
    report: LayerReport
    keys: Cache
    values: Cache
    inputs: Sequence[ir.Value]  # all that `operands` reads of the source graph: the queries first, the values last
    operands: Operands
    output: ir.Value
    heads_first: bool  # whether `output` has its heads before the tokens of a sequence
    fixed_buffer: bool = False  # whether the source's past is a preallocated buffer
