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
from kvplug.graph.passes.matmuls.matrices import INT8_ARITHMETIC
from kvplug.graph.passes.upcast import upcast_activations
from kvplug.graph.toolkit import HALF_TYPES, MATMUL_NBITS, MICROSOFT, attribute, kind
from kvplug.ort.session import CPU_PROVIDER, open_session, quiet_options, translate_errors
from kvplug_export.rewriting.analysis import Interface, Steps, dims, dtype_of
from kvplug_export.rewriting.analysis.trace import Spec
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.source_file import load_source
from kvplug_export.threads import session_threads
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import Row
from kvplug_export.verify.sequences import CHUNK, Passage

QUANTISED = {"DequantizeLinear", "MatMulInteger", MATMUL_NBITS, MICROSOFT + "QMoE"}
DECODED = 24  # the last tokens of a passage have a step each
# A graph's noise is measured by running it again in short steps. That alone may flip no rounding, where another order
# of summation would, so after each step its cache also gets a relative error of a few float16 roundings.
DISTURBANCE = 2**-10
SHORT_STEP = 8


class Past(NamedTuple):
    name: str
    present: str
    spec: Spec  # in some step
    axis: int | None  # of positions. A recurrent state has none.
    buffer: int | None  # the rows that it needs from the start, if it is preallocated


@dataclass(frozen=True)
class Original:
    """What is needed to run the source file, noted before its graph is converted."""

    inputs: Interface  # a copy, with no tie to the graph
    pasts: list[Past]
    logits: str
    chunked: bool  # it can take several tokens after a past
    rounds: bool  # the graph is 16-bit or quantised
    half_angles: bool  # rotary angles are 16-bit, and whether ONNX Runtime rounds those depends on the nodes nearby
    int8_activations: bool  # a MatMulNBits rounds its input to int8, which each kernel does in its own way

    @staticmethod
    def of(layers: Sequence[Layer], steps: Steps, nodes: Sequence[ir.Node]) -> "Original":
        interface = steps.interface
        pasts = {}
        for layer in layers:
            for cache in (layer.keys, layer.values):
                spec = steps.first.spec(cache.extended)._replace(dtype=dtype_of(cache.past))
                buffer = (layer.report.window or steps.far.total) if layer.fixed_buffer else None
                pasts[cache.past] = Past(str(cache.past.name), str(cache.present.name), spec, cache.axis, buffer)
        for state in interface.states:
            spec = steps.first.spec(state.past)
            pasts[state.past] = Past(str(state.past.name), str(state.present.name), spec, None, None)

        def copy(value: ir.Value) -> ir.Value:
            return ir.val(value.name, dtype_of(value), dims(value))

        inputs = Interface(
            copy(interface.ids),
            masks=[*map(copy, interface.masks)],
            positions=[*map(copy, interface.positions)],
            caches={},
            logits=ir.Value(),
            switch=interface.switch and (copy(interface.switch[0]), interface.switch[1]),
            past_lengths=[*map(copy, interface.past_lengths)],
            logit_counts=[*map(copy, interface.logit_counts)],
        )
        half_ops = {kind(node) for node in nodes if steps.first.spec(node.outputs[0]).dtype in HALF_TYPES}
        rounds = bool(half_ops - {"Constant"}) or any(kind(node) in QUANTISED for node in nodes)
        logits = str(interface.logits.name)
        int8 = any(attribute(node, "accuracy_level") == INT8_ARITHMETIC for node in nodes)
        return Original(inputs, [*pasts.values()], logits, steps.chunked, rounds, "Cos" in half_ops, int8)

    def reference(self, file: Path, passages: Sequence[Passage], dtype: str) -> Reference:
        """Run the source. If it rounds, a disturbed run gives the noise, which is filed under `dtype`."""
        reference = Reference.of(passages, self.rows(file, passages))
        if not self.rounds:
            return reference
        noise = reference.distances(self.rows(file, passages, DISTURBANCE))
        if not np.isfinite(noise.error).all():
            raise KvplugError(f"{file} gives logits that are not finite.")
        return replace(reference, noise={dtype: noise})

    def rows(self, file: Path, passages: Sequence[Passage], disturbance: float = 0) -> Iterator[Row]:
        """Yield the source's logits. `disturbance` is the share by which its cache is made wrong.

        A disturbed run also takes other steps, and leaves out the roundings that each kernel does in its own way.
        """
        is_changed = disturbance and (self.half_angles or self.int8_activations)
        file, changed = _more_exact(file, upcast=self.half_angles) if is_changed else (file, None)
        options = quiet_options(session_threads())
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
        """Return whether a step has logits for all of its tokens, and not only for the last."""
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
        caches = [_empty_cache(past, len(tokens)) for past in self.pasts]
        outputs = [self.logits, *(past.present for past in self.pasts)]
        generator = np.random.default_rng(0)
        for start, end in pairwise([0, *ends]):
            feed = {value.name: array for value, array in self.inputs.feed(tokens[start:end], start).items()}
            feed |= {past.name: cache for past, cache in zip(self.pasts, caches, strict=True)}
            with translate_errors(f"The source model fails on {end - start} tokens after {start} others"):
                logits, *caches = session.run(outputs, feed)
            yield logits.reshape(-1, logits.shape[-1]).astype(np.float32, copy=False)
            if disturbance:
                for past, cache in zip(self.pasts, caches, strict=True):
                    new = _written_part(past, cache, start, end)
                    new[...] = new * (1 + disturbance * generator.standard_normal(new.shape))


def _more_exact(file: Path, upcast: bool) -> tuple[Path, bytes]:
    """Return a path beside the real files of the model's weights, and the model with no int8 activations."""
    model = load_source(file)
    weights = (value.const_value for value in model.graph.initializers.values())
    home = next((weight.base_dir for weight in weights if isinstance(weight, ir.ExternalTensor)), file.parent)
    for node in model.graph.all_nodes():
        if kind(node) == MATMUL_NBITS:
            node.attributes.pop("accuracy_level", None)
    if upcast:
        upcast_activations(model)
    return Path(home, file.name), bytes(ir.to_proto(model).SerializeToString())


def _written_part(past: Past, cache: Array, start: int, end: int) -> Array:
    """Return a view of what the step of these positions wrote."""
    if past.axis is None:
        return cache
    rows = np.moveaxis(cache, past.axis, 0)
    return rows[start:end] if past.buffer else rows[start - end :]


def _empty_cache(past: Past, length: int) -> Array:
    shape = list(past.spec.shape)
    if past.axis is not None:
        shape[past.axis] = max(past.buffer, length) if past.buffer else 0
    return np.zeros(shape, past.spec.dtype.numpy())
