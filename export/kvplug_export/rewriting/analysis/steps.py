"""What holds for a value in every step, found by comparing traces of several sizes."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.nodes import present
from kvplug_export.rewriting.analysis.interface import Interface
from kvplug_export.rewriting.analysis.standard_ops import Ops
from kvplug_export.rewriting.analysis.trace import Origin, StepFailure, Trace

SHORTEST_CONTEXT = 8


class Steps:
    """Traces at sizes that tell apart constants, what follows the step's length, and what follows the past's."""

    def __init__(self, interface: Interface, opset: int, max_context: int, chunked: bool) -> None:
        """`chunked`: the source can take several tokens after a past."""
        self._interface, self._ops, self.chunked = interface, Ops(opset), chunked
        self._prompts: dict[int, Trace] = {}
        past = 2 if chunked else 0
        self.near = [Trace(interface, self._ops, *sizes) for sizes in ((3, past), (5, past), (1, 6))]
        self.first = self.near[0]
        self.end_at(max_context)

    def end_at(self, max_context: int) -> None:
        if max_context < SHORTEST_CONTEXT:
            raise KvplugError(f"its context is {max_context} tokens, and at least {SHORTEST_CONTEXT} are needed.")
        tokens = 2 if self.chunked and not self._interface.takes_one_token else 1
        self.far = Trace(self._interface, self._ops, tokens, max_context - tokens)
        self.all = [*self.near, self.far]
        # Those that the source is meant for. A branch that was traced with one token may have no causal mask.
        self.meant = [trace for trace in self.all if trace.tokens == 1 or not self._interface.takes_one_token]
        if tokens == 1:
            # It takes two far positions to tell a window from attention in chunks.
            self.meant.append(Trace(self._interface, self._ops, 1, max_context - 2))

    def prompt(self, tokens: int) -> Trace:
        if tokens not in self._prompts:
            self._prompts[tokens] = Trace(self._interface, self._ops, tokens, 0)
        return self._prompts[tokens]

    def origin(self, value: ir.Value) -> Origin:
        return self.first.spec(value).origin

    def carriers(self, node: ir.Node) -> list[ir.Value]:
        """Its inputs that depend on the tokens."""
        return [value for value in dict.fromkeys(present(node.inputs)) if self.origin(value) == Origin.TOKENS]

    def constant(self, value: ir.Value) -> Array | None:
        """Its content, if that is the same in every step."""
        if self.origin(value) == Origin.TOKENS or len({trace.shape(value) for trace in self.all}) > 1:
            return None
        first = self.first.array(value)
        if any(not np.array_equal(first, trace.array(value)) for trace in self.all[1:]):
            return None
        # A long prompt may differ from all of those, if the source can take one.
        with suppress(StepFailure):
            return first if np.array_equal(first, self.prompt(self.far.total).array(value)) else None
        return first

    def position_offset(self, value: ir.Value) -> int | None:
        """If it holds each token's position plus some number, then that number."""
        if self.origin(value) != Origin.STEP or any(trace.spec(value).size != trace.tokens for trace in self.all):
            return None
        offsets = np.concatenate([trace.array(value).ravel().astype(float) - trace.positions for trace in self.all])
        return int(offsets[0]) if (offsets == offsets[0].round()).all() else None
