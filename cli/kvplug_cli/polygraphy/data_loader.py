"""Random inputs that are a valid step. Polygraphy's own random indices are not."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from kvplug.backends.base import Limits
from kvplug.dtypes import INT8, Array, DType
from kvplug.graph.metadata import MAX_CONTEXT_KEY
from kvplug.ops.schema import INT32_MAX
from kvplug.ort.binding import run_in_place
from kvplug.ort.session import create_cpu_session, quiet_options, translate_errors
from kvplug_cli.polygraphy.interop import exchange_type, reported
from kvplug_export.io.onnx_files import load_model, model_file
from kvplug_export.verify.model_inputs import ModelInputs
from kvplug_export.verify.random_steps import KINDS, RandomStep
from kvplug_export.verify.sequences import sample_corpus

# For sizes that neither the model nor the step fixes.
FALLBACK_SIZES = {"num_heads": 4, "kv_heads": 2, "key_size": 16, "value_size": 16, "nope_size": 8, "row_size": 24}


class StepLoader:
    """A prefill, a decode and a mixed step in turn, in shuffled blocks.

    A language model reads pieces of a sample text, if its tokenizer is beside it, and its caches hold what it wrote for
    the sequences' earlier tokens. Every other value is random.
    """

    @reported()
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
        self._inputs = ModelInputs(graph, input_shapes)
        self._writes_history = isinstance(ModelInputs(graph).shapes.get("input_ids", [0])[0], str)

        self._fixed = {"max_context": int(loaded.metadata_props.get(MAX_CONTEXT_KEY, INT32_MAX))}
        for output in graph.outputs:
            if output.name == "logits" and output.shape and isinstance(output.shape[-1], int):
                self._fixed["vocab_size"] = output.shape[-1]
        self._fixed |= {dim.name: size - dim.plus for dim, size in self._inputs.named_sizes() if isinstance(size, int)}
        self._corpus = sample_corpus(self._path.parent, self._fixed.get("vocab_size", 2))

    def within(self, limits: Limits | None) -> Self:
        """Keep the steps to what an engine takes."""
        if limits:
            self._fixed |= {name: size for name, size in limits._asdict().items() if isinstance(size, int)}
        return self

    def __len__(self) -> int:
        return self.iterations

    @reported()
    def __iter__(self) -> Iterator[dict[str, Array]]:
        # A trained model magnifies rounding a hundredfold over random keys, so it writes its own past.
        session = create_cpu_session(self._path, quiet_options()) if self._writes_history else None
        return (self._feed(index, session) for index in range(self.iterations))

    @reported()
    def _feed(self, index: int, session: Any) -> dict[str, Array]:
        generator = np.random.default_rng([self.seed, index])
        step = RandomStep(list(KINDS)[index % len(KINDS)], self._fixed, self._corpus, generator)
        indices = self._by_name(step.inputs())
        sizes = FALLBACK_SIZES | step.sizes
        symbols = {size: sizes.get(dim.name, 1) + dim.plus for dim, size in self._inputs.named_sizes()}
        others = {
            name: _random(
                [symbols.get(n, 1) if isinstance(n, str) else n for n in shape], self._inputs.types[name], generator
            )
            for name, shape in self._inputs.shapes.items()
            if name not in indices
        }
        if session and (history := step.history()):
            with translate_errors("The model failed"):
                run_in_place(session, others | self._by_name(history))
        feed = others | indices
        return {name: feed[name].astype(exchange_type(dtype), copy=False) for name, dtype in self._inputs.types.items()}

    def _by_name(self, by_role: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: by_role[role].astype(self._inputs.types[name])
            for name, role in self._inputs.roles.items()
            if role in by_role
        }


def _random(shape: Sequence[int], dtype: DType, generator: np.random.Generator) -> Array:
    if dtype == INT8:
        return generator.integers(-128, 128, shape, dtype)
    if dtype.kind in "iub":
        return generator.integers(0, 2, shape).astype(dtype)
    return generator.standard_normal(shape, np.float32).astype(dtype)
