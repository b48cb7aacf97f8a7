"""Random inputs that are a valid step. Polygraphy's own random indices are not."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import INT8, Array, DType
from kvplug.folder import MAX_CONTEXT_KEY
from kvplug.ops import DOMAIN, OPS
from kvplug.ops.schema import INT32_MAX, TOKENS, Dim
from kvplug.ort.binding import run_in_place
from kvplug.ort.session import create_session, plain_errors, quiet_options
from kvplug_cli.polygraphy.interop import exchange_type, reported
from kvplug_cli.polygraphy.steps import KINDS, RandomStep
from kvplug_export.onnx_files import load_model, model_file

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

BY_NAME = {tensor.name: tensor.dims for op in OPS.values() for tensor in op.inputs} | {
    "input_ids": (TOKENS,),
    "position_ids": (TOKENS,),
    "logit_rows": (Dim("rows"),),
}
# For sizes that neither the model nor the step fixes.
FALLBACK_SIZES = {"num_heads": 4, "kv_heads": 2, "key_size": 16, "value_size": 16}


class StepLoader:
    """A prefill, a decode and a mixed step in turn, in shuffled blocks.

    A language model's caches hold what it wrote for the sequences' earlier tokens. Every other value is random.
    """

    @reported
    def __init__(
        self,
        model: str | os.PathLike[str],
        seed: int | None = None,
        iterations: int | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.seed = 1 if seed is None else seed
        self.iterations = len(KINDS) if iterations is None else iterations
        self._path = model_file(Path(model))
        loaded = load_model(self._path)
        graph = loaded.graph
        inputs = {value.name: value for value in graph.inputs if value.name and not value.is_initializer()}
        self._types = {name: (value.dtype or ir.DataType.FLOAT).numpy() for name, value in inputs.items()}
        self._roles = {name: _role(value) for name, value in inputs.items()}
        self._shapes = {name: _dims(value.shape or ()) for name, value in inputs.items()}
        self._writes_history = isinstance(self._shapes.get("input_ids", [0])[0], str)
        self._shapes |= {name: list(shape) for name, shape in (input_shapes or {}).items() if name in inputs}

        self._fixed = {"max_context": int(loaded.metadata_props.get(MAX_CONTEXT_KEY, INT32_MAX))}
        for output in graph.outputs:
            if output.name == "logits" and output.shape and isinstance(output.shape[-1], int):
                self._fixed["vocab_size"] = output.shape[-1]
        self._fixed |= {dim.name: size - dim.plus for dim, size in self._named_sizes() if isinstance(size, int)}

    def __len__(self) -> int:
        return self.iterations

    @reported
    def __iter__(self) -> Iterator[dict[str, Array]]:
        # A trained model magnifies rounding a hundredfold over random keys, so it writes its own past.
        session = create_session(self._path, quiet_options()) if self._writes_history else None
        return (self._feed(index, session) for index in range(self.iterations))

    @reported
    def _feed(self, index: int, session: InferenceSession | None) -> dict[str, Array]:
        generator = np.random.default_rng([self.seed, index])
        step = RandomStep(list(KINDS)[index % len(KINDS)], self._fixed, generator)
        indices, sizes = self._by_name(step.inputs()), FALLBACK_SIZES | step.sizes
        symbols = {size: sizes.get(dim.name, 1) + dim.plus for dim, size in self._named_sizes()}
        others = {
            name: _random([symbols.get(n, 1) if isinstance(n, str) else n for n in shape], self._types[name], generator)
            for name, shape in self._shapes.items()
            if name not in indices
        }
        if session and (history := step.history()):
            with plain_errors("The model failed"):
                run_in_place(session, others | self._by_name(history))
        feed = others | indices
        return {name: feed[name].astype(exchange_type(dtype), copy=False) for name, dtype in self._types.items()}

    def _by_name(self, by_role: Mapping[str, Array]) -> dict[str, Array]:
        return {name: by_role[role].astype(self._types[name]) for name, role in self._roles.items() if role in by_role}

    def _named_sizes(self) -> Iterator[tuple[Dim, int | str]]:
        """The inputs' sizes, each with the schema's name for it."""
        for name, shape in self._shapes.items():
            dims = BY_NAME.get(self._roles[name], ())
            # A packed buffer shares only its first dimension with the tensor inside it.
            yield from zip(dims if len(dims) == len(shape) else dims[:1], shape, strict=False)


def _role(value: ir.Value) -> str:
    """What the ops call this input, or else its own name without the layer."""
    for node, index in value.uses():
        if node.domain == DOMAIN and node.op_type in OPS and index < len(OPS[node.op_type].inputs):
            return OPS[node.op_type].inputs[index].name
    return (value.name or "").partition(".")[0]


def _dims(shape: Iterable[int | ir.SymbolicDim]) -> list[int | str]:
    return [dim if isinstance(dim, int) else dim.value or f"unnamed {uuid.uuid4()}" for dim in shape]


def _random(shape: Sequence[int], dtype: DType, generator: np.random.Generator) -> Array:
    if dtype == INT8:
        return generator.integers(-128, 128, shape, dtype)
    if dtype.kind in "iub":
        return generator.integers(0, 2, shape).astype(dtype)
    return generator.standard_normal(shape, np.float32).astype(dtype)
