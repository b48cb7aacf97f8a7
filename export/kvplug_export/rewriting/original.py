"""Running the source file as its users do, on stock ONNX Runtime and its own cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ort.session import plain_errors, quiet_options, stock_session
from kvplug_export.probe import CHUNK, TAIL, Probe, rerouted
from kvplug_export.rewriting.interface import Interface, dims, dtype_of
from kvplug_export.rewriting.layer import Layer
from kvplug_export.rewriting.trace import Steps

# To measure a graph's noise it runs again in other chunks, with its cache disturbed by about this share: a few
# roundings of float16. Chunks alone may flip no rounding at all, where another order of sums would.
OTHER_CHUNK, DISTURBANCE = 100, 2**-10


class Past(NamedTuple):
    name: str
    present: str
    empty: Array
    axis: int
    buffer: int | None  # the least rows that it needs from the start, if it does not grow


@dataclass(frozen=True)
class Original:
    inputs: Interface  # a copy, with no tie to the graph
    pasts: list[Past]
    logits: str
    chunked: bool  # it can take several tokens after a past
    rounds: bool  # it is 16-bit or quantised
    has_experts: bool

    @staticmethod
    def of(interface: Interface, layers: Sequence[Layer], steps: Steps, rounds: bool, has_experts: bool) -> "Original":
        pasts = []
        for layer in layers:
            for cache in (layer.keys, layer.values):
                shape = list(steps.first.shape(cache.joined))
                shape[cache.axis] = 0
                empty = np.zeros(shape, dtype_of(cache.past).numpy())
                buffer = (layer.report.window or steps.far.total) if layer.fixed_buffer else None
                pasts.append(Past(str(cache.past.name), str(cache.present.name), empty, cache.axis, buffer))

        def copy(value: ir.Value) -> ir.Value:
            return ir.val(value.name, dtype_of(value), dims(value))

        masks, positions = [*map(copy, interface.masks)], [*map(copy, interface.positions)]
        switch = interface.switch and (copy(interface.switch[0]), interface.switch[1])
        inputs = Interface(copy(interface.ids), masks, positions, {}, ir.Value(), switch)
        return Original(inputs, pasts, str(interface.logits.name), steps.chunked, rounds, has_experts)

    def probe(self, file: Path, sequences: Sequence[Array]) -> Probe:
        options = quiet_options()
        # Some builders declare wrong shapes, by which a session would reuse buffers.
        options.enable_mem_reuse = False
        session = stock_session(file, options)
        logits = np.concatenate([self._tail(session, tokens, CHUNK, 0) for tokens in sequences])
        if not np.isfinite(logits).all():
            raise KvplugError(f"{file} gives logits that are not finite.")
        noise = 0.0
        if self.rounds:
            again = np.concatenate([self._tail(session, tokens, OTHER_CHUNK, DISTURBANCE) for tokens in sequences])
            errors = np.abs(again - logits).max(axis=1)
            if self.has_experts:
                errors[rerouted(errors, len(errors))] = 0
            noise = float(errors.max())
        return Probe(sequences, np.arange(logits.shape[1]), logits, noise, (), self.rounds and self.has_experts)

    def _tail(self, session: Any, tokens: Array, chunk: int, disturbance: float) -> Array:
        """The logits of the last positions: a prefill up to the first of them, then one token a step."""
        first = max(len(tokens) - TAIL, 0) + 1
        if self.inputs.takes_one_token and not self.inputs.switch:
            chunk = 1
        elif self.inputs.switch or not self.chunked:
            chunk = first
        ends = [*range(chunk, first, chunk), *range(first, len(tokens) + 1)]
        caches = [_start(past, len(tokens)) for past in self.pasts]
        outputs, generator, rows = [self.logits, *(past.present for past in self.pasts)], np.random.default_rng(0), []
        for start, end in zip([0, *ends], ends, strict=False):
            feed = {value.name: array for value, array in self.inputs.feed(tokens[start:end], start).items()}
            feed |= {past.name: cache for past, cache in zip(self.pasts, caches, strict=True)}
            with plain_errors(f"The source model fails on {end - start} tokens after {start} others"):
                logits, *caches = session.run(outputs, feed)
            if end >= first:
                rows.append(logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32))
            for past, cache in zip(self.pasts, caches, strict=True) if disturbance else ():
                new = np.moveaxis(cache, past.axis, 0)[: end if past.buffer else None][start - end :]
                new[...] = new * generator.normal(1, disturbance, new.shape)
        return np.stack(rows)


def _start(past: Past, length: int) -> Array:
    shape = list(past.empty.shape)
    shape[past.axis] = max(past.buffer, length) if past.buffer else 0
    return np.zeros(shape, past.empty.dtype)
