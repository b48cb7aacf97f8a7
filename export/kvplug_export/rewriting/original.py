"""Running the source file as its users do, on stock ONNX Runtime and its own cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ort.nodes import MICROSOFT, kind
from kvplug.ort.session import CPU_PROVIDER, open_session, plain_errors, quiet_options
from kvplug.ort.upcast import NARROW, infer_types, upcast
from kvplug_export.probe import TAIL
from kvplug_export.replay import CHUNK
from kvplug_export.rewriting.interface import Interface, dims, dtype_of
from kvplug_export.rewriting.layer import Layer
from kvplug_export.rewriting.source_file import load_source
from kvplug_export.rewriting.steps import Steps

QUANTISED = {"DequantizeLinear", "MatMulInteger", MICROSOFT + "MatMulNBits", MICROSOFT + "QMoE"}
OTHER_CHUNK = 100


class Rounding(NamedTuple):
    any: bool  # the graph is 16-bit or quantised
    angles: bool  # rotary angles are 16-bit, and whether ONNX Runtime rounds those depends on the nodes around them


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
    rounding: Rounding

    @staticmethod
    def of(interface: Interface, layers: Sequence[Layer], steps: Steps, nodes: Sequence[ir.Node]) -> "Original":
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
        return Original(inputs, pasts, str(interface.logits.name), steps.chunked, _rounding(nodes, steps))

    def tail_logits(self, file: Path, sequences: Sequence[Array], disturbance: float = 0) -> Array:
        """`disturbance` is the share by which its cache is made wrong.

        A disturbed run also takes other steps, and is in float32 if the graph's rotary angles are not.
        """
        file, changed = _in_float32(file) if disturbance and self.rounding.angles else (file, None)
        options = quiet_options()
        # Some builders declare wrong shapes, by which a session would reuse buffers.
        options.enable_mem_reuse = False
        session = open_session(file, options, CPU_PROVIDER, changed)
        logits = np.concatenate([self._tail(session, tokens, disturbance) for tokens in sequences])
        if not np.isfinite(logits).all():
            raise KvplugError(f"{file} gives logits that are not finite.")
        return logits

    def _tail(self, session: Any, tokens: Array, disturbance: float) -> Array:
        """The logits of the last positions. Only each step's last row is read, for some graphs give no other."""
        chunk, decoded = (OTHER_CHUNK, 2 * TAIL) if disturbance else (CHUNK, TAIL - 1)
        first = max(len(tokens) - decoded, 1)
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
            rows.append(logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32))
            for past, cache in zip(self.pasts, caches, strict=True) if disturbance else ():
                new = np.moveaxis(cache, past.axis, 0)[: end if past.buffer else None][start - end :]
                new[...] = new * (1 + disturbance * generator.standard_normal(new.shape))
        return np.stack(rows[-TAIL:])


def _rounding(nodes: Sequence[ir.Node], steps: Steps) -> Rounding:
    kinds = {kind(node) for node in nodes}
    narrow = {kind(node) for node in nodes if steps.first.spec(node.outputs[0]).dtype in NARROW}
    return Rounding(bool(narrow - {"Constant"} or kinds & QUANTISED), "Cos" in narrow)


def _in_float32(file: Path) -> tuple[Path, bytes]:
    """A place beside the real files of its weights, and the model."""
    model = load_source(file)
    weights = (value.const_value for value in model.graph.initializers.values())
    home = next((weight.base_dir for weight in weights if isinstance(weight, ir.ExternalTensor)), file.parent)
    infer_types(model)
    upcast(model, kept={*model.graph.inputs, *model.graph.outputs})
    return Path(home, file.name), bytes(ir.to_proto(model).SerializeToString())


def _start(past: Past, length: int) -> Array:
    shape = list(past.empty.shape)
    shape[past.axis] = max(past.buffer, length) if past.buffer else 0
    return np.zeros(shape, past.empty.dtype)
