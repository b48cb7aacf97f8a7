"""Running the source file as its users do, on stock ONNX Runtime and its own cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.nodes import MICROSOFT, kind
from kvplug.graph.passes.upcast import NARROW, infer_types, upcast
from kvplug.ort.session import CPU_PROVIDER, open_session, plain_errors, quiet_options
from kvplug_export.rewriting.analysis.interface import Interface, dims, dtype_of
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.source_file import load_source
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import Row
from kvplug_export.verify.sequences import CHUNK, Passage

QUANTISED = {"DequantizeLinear", "MatMulInteger", MICROSOFT + "MatMulNBits", MICROSOFT + "QMoE"}
DECODED = 24  # the last tokens of a passage have a step each
# Other steps alone may flip no rounding at all, where another order of sums would. So to measure a graph's noise, its
# cache also gets an error of a few roundings of float16, after each of many short steps.
DISTURBANCE = 2**-10
SHORT_STEP = 8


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

    def reference(self, file: Path, passages: Sequence[Passage], dtype: str) -> Reference:
        """Run the source. If it rounds, a disturbed run gives the noise, which is filed under `dtype`."""
        reference = Reference.of(passages, self.rows(file, passages))
        if not self.rounding.any:
            return reference
        noise = reference.distances(self.rows(file, passages, DISTURBANCE))
        if not np.isfinite(noise.error).all():
            raise KvplugError(f"{file} gives logits that are not finite.")
        return replace(reference, noise={dtype: noise})

    def rows(self, file: Path, passages: Sequence[Passage], disturbance: float = 0) -> Iterator[Row]:
        """Yield the source's logits. `disturbance` is the share by which its cache is made wrong.

        A disturbed run also takes other steps, and is in float32 if the graph's rotary angles are not.
        """
        file, changed = _in_float32(file) if disturbance and self.rounding.angles else (file, None)
        options = quiet_options()
        # Some builders declare wrong shapes, by which a session would reuse buffers.
        options.enable_mem_reuse = False
        session = open_session(file, options, CPU_PROVIDER, changed)
        step = SHORT_STEP if disturbance else CHUNK
        if not self._gives_every_row(session):
            step = 1
        for index, (tokens, first) in enumerate(passages):
            ends = self._step_ends(first, len(tokens), step)
            for end, logits in zip(ends, self._run(session, tokens, ends, disturbance), strict=True):
                for position in range(max(first, end - len(logits)), end):
                    yield Row(index, position, logits[position - end])

    @property
    def _takes_a_prompt(self) -> bool:
        return bool(self.inputs.switch) or not self.inputs.takes_one_token

    def _gives_every_row(self, session: Any) -> bool:
        """Whether a step has logits for all of its tokens, and not only for the last."""
        return self._takes_a_prompt and len(next(self._run(session, np.zeros(2, np.int64), [2]))) == 2

    def _step_ends(self, first: int, length: int, step: int) -> list[int]:
        """Return where each step ends. Those that give the rows from `first` on have up to `step` tokens."""
        if not self._takes_a_prompt:
            return list(range(1, length + 1))
        decode = max(length - DECODED, 1)
        prompt = min(first + step, decode)
        if self.inputs.switch or not self.chunked:
            return list(range(prompt, length + 1))
        return [*range(CHUNK, prompt, CHUNK), *range(prompt, decode, step), *range(decode, length + 1)]

    def _run(self, session: Any, tokens: Array, ends: Sequence[int], disturbance: float = 0) -> Iterator[Array]:
        """Yield each step's logits."""
        caches = [_start(past, len(tokens)) for past in self.pasts]
        outputs = [self.logits, *(past.present for past in self.pasts)]
        generator = np.random.default_rng(0)
        for start, end in pairwise([0, *ends]):
            feed = {value.name: array for value, array in self.inputs.feed(tokens[start:end], start).items()}
            feed |= {past.name: cache for past, cache in zip(self.pasts, caches, strict=True)}
            with plain_errors(f"The source model fails on {end - start} tokens after {start} others"):
                logits, *caches = session.run(outputs, feed)
            yield logits.reshape(-1, logits.shape[-1]).astype(np.float32, copy=False)
            for past, cache in zip(self.pasts, caches, strict=True) if disturbance else ():
                new = np.moveaxis(cache, past.axis, 0)[: end if past.buffer else None][start - end :]
                new[...] = new * (1 + disturbance * generator.standard_normal(new.shape))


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
