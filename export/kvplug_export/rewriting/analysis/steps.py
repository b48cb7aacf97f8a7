"""What holds for a value in every step, found by comparing traces of several sizes."""

from contextlib import suppress
from copy import copy
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.toolkit import present
from kvplug_export.rewriting.analysis.interface import Interface
from kvplug_export.rewriting.analysis.standard_ops import op_finder
from kvplug_export.rewriting.analysis.trace import Origin, StepFailure, Trace

SHORTEST_CONTEXT = 8


class Steps:
    """Traces whose sizes tell apart constants, values that follow the step's length, and those that follow the past's.

    Attributes:
        chunked: Whether the source is taken to accept several tokens after a past.
        near: Three short steps at the start of the context, of which `first` is the first.
        far: A step at the end of the context.
        all: `near` and `far`.
        supported: The steps whose masks can be trusted, because the source was exported to run them.
        packed: The steps as kvplug runs them. That is this object, unless it came from `one_sequence`.
    """

    def __init__(self, interface: Interface, opset: int, max_context: int, chunked: bool) -> None:
        self.chunked = chunked
        self.interface = interface
        # trace(tokens, past) returns the trace of that step, which is made once.
        self.trace = cache(partial(Trace, interface, op_finder(opset)))
        past = 2 if chunked else 0
        self.near = [self.trace(3, past), self.trace(5, past), self.trace(1, 6)]
        self.first = self.near[0]
        self.packed = self
        self.end_at(max_context)

    def end_at(self, max_context: int) -> None:
        """Put the far step at the end of a context of this length."""
        if max_context < SHORTEST_CONTEXT:
            raise KvplugError(f"its context is {max_context} tokens, and at least {SHORTEST_CONTEXT} are needed.")
        tokens = 2 if self.chunked and not self.interface.takes_one_token else 1
        self.far = self.trace(tokens, max_context - tokens)
        self.all = [*self.near, self.far]
        # A branch that was traced with one token may have no causal mask.
        self.supported = [trace for trace in self.all if trace.tokens == 1 or not self.interface.takes_one_token]
        if tokens == 1:
            # It takes two far positions to tell a sliding window from chunked attention.
            self.supported.append(self.trace(1, max_context - 2))

    @property
    def one_sequence(self) -> "Steps":
        """These steps with a batch of one, in which attention is read and the source is run."""
        if not self.interface.by_batch:
            return self
        steps = copy(self)
        steps.near = [self.trace(1, past) for past in (2, 4, 6)]
        steps.first = steps.near[0]
        steps.end_at(self.far.total)
        return steps

    def origin(self, value: ir.Value) -> Origin:
        return self.first.spec(value).origin

    def token_inputs(self, node: ir.Node) -> list[ir.Value]:
        """Return the node's inputs that depend on the tokens."""
        return [value for value in dict.fromkeys(present(node.inputs)) if self.origin(value) == Origin.TOKENS]

    def constant(self, value: ir.Value) -> Array | None:
        """Return the value's content, if that is the same in every step."""
        if self.origin(value) == Origin.TOKENS or len({trace.shape(value) for trace in self.all}) > 1:
            return None
        first = self.first.array(value)
        if any(not np.array_equal(first, trace.array(value)) for trace in self.all[1:]):
            return None
        # A long prompt may differ from all of those, if the source can take one.
        with suppress(StepFailure):
            return first if np.array_equal(first, self.trace(self.far.total, 0).array(value)) else None
        return first

    def position_offset(self, value: ir.Value) -> int | None:
        """Return `n` if the value holds each token's position plus `n`."""
        if self.origin(value) != Origin.STEP or any(trace.spec(value).size != trace.tokens for trace in self.all):
            return None
        offsets = np.concatenate([trace.array(value).ravel().astype(float) - trace.positions for trace in self.all])
        return int(offsets[0]) if (offsets == offsets[0].round()).all() else None
