"""Quantising a model's matrices to int4 a layer at a time, and measuring the harm that each one does.

Every layer gets the activations of the unquantised model. A matrix's harm is the relative squared error that it alone
causes in the residual stream at the end of its layer, on tokens that it was not fitted to.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.backends.base import allocate_caches
from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError
from kvplug.model.spec import ModelSpec
from kvplug.model.step import Segment, completed, pack_step
from kvplug_export.quantisation.compensation import Compensator, Multiplier
from kvplug_export.quantisation.layers import Layer, LayerSession
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix
from kvplug_export.quantisation.observed import ObservedModel, Product
from kvplug_export.quantisation.reading import read_whole
from kvplug_export.quantisation.rounding import BLOCK_SIZE
from kvplug_export.quantisation.selection import Target
from kvplug_export.quantisation.texts import MOST_TOKENS
from kvplug_export.verify.perplexity import PASSAGE

Values = dict[str, Array]  # by their names in the graph

PROBE_TOKENS = 256  # that measure the harm. They go through a layer once for each of its matrices.


class Calibrated(NamedTuple):
    name: str
    matrix: QuantisedMatrix
    harm: float


class Calibration:
    """Takes the calibration text through a model, whose weights are beside `file`."""

    def __init__(self, model: ir.Model, file: Path, spec: ModelSpec, passages: Sequence[list[int]]) -> None:
        self._observed = ObservedModel(model, spec, np.unique(np.concatenate(passages)))
        self._file = file
        self._multiply = Multiplier()
        # The first passage measures the harm, and the rest are fitted to.
        passages = [passages[0][:PROBE_TOKENS], *passages[1:]]
        steps = [pack_step([Segment(tokens, 0, [0], len(tokens))], PASSAGE) for tokens in passages]
        # What each passage brings to the next layer.
        self._states = [completed(step, spec).inputs() for step in steps]
        self._step_inputs = list(spec.inputs)
        # Never written, and so never resident: a layer's caches are copied, since they are not bound as outputs.
        self._constants = allocate_caches(spec, 1, PASSAGE, np.zeros) | self._observed.tables

    def quantise(self, targets: Sequence[Target], progress: Callable[[str], object]) -> Iterator[Calibrated]:
        """Yield each target that one matmul reads. Any other has no one set of activations, and is left out."""
        names = [product.weight.data.name for product in self._observed.products.values()]
        scale_types = {target.name: target.scale_dtype for target in targets if names.count(target.name) == 1}
        for number, layer in enumerate(self._observed.layers, 1):
            progress(f"Quantising its weights: layer {number} of {len(self._observed.layers)}")
            yield from self._quantise_layer(layer, scale_types)

    def _quantise_layer(self, layer: Layer, scale_types: Mapping[str, DType]) -> Iterator[Calibrated]:
        products = [self._observed.products[node] for node in layer.nodes if node in self._observed.products]
        by_activations = defaultdict(list)
        for product in products:
            if product.weight.data.name in scale_types:
                by_activations[product.activations].append(product)
        firsts = [group[0] for group in by_activations.values()]
        observed = [value for first in firsts for value in (first.activations, first.counts) if value]
        session = LayerSession(self._observed.model, self._file, layer, observed, self._states[0])
        fed = self._constants | {str(product.matrix.name): read_whole(product.weight) for product in products}

        probe = fed | self._states[0]
        rows = self._advance(session, layer, fed, firsts)
        expected = self._states[0]
        for activations, group in by_activations.items():
            matrices = [(fed[str(each.matrix.name)], scale_types[str(each.weight.data.name)]) for each in group]
            for product, matrix in zip(group, self._fit(matrices, rows.pop(activations)), strict=True):
                found = session.run(probe | {str(product.matrix.name): matrix.dequantise()})
                harm = sum(_relative_error(found[str(each.name)], expected[str(each.name)]) for each in layer.hidden)
                del found
                yield Calibrated(str(product.weight.data.name), matrix, harm)

    def _advance(
        self, session: LayerSession, layer: Layer, fed: Values, products: Sequence[Product]
    ) -> dict[ir.Value, list[list[Array]]]:
        """Take every passage through the layer. Return the products' activations, by passage and by expert."""
        kept = [*self._step_inputs, *(str(value.name) for value in layer.outputs)]
        rows: dict[ir.Value, list[list[Array]]] = {product.activations: [] for product in products}
        for index, state in enumerate(self._states):
            values = session.run(fed | state)
            self._states[index] = {name: values[name] for name in kept}
            for product in products if index else ():
                rows[product.activations].append(_rows_by_expert(product, values))
        return rows

    def _fit(self, matrices: Sequence[tuple[Array, DType]], rows: list[list[Array]]) -> list[QuantisedMatrix]:
        """Quantise matrices, or stacks, that multiply the same rows."""
        results = [_empty(matrix.shape, scale_dtype) for matrix, scale_dtype in matrices]
        for expert in range(len(rows[0])):
            compensator = Compensator(np.concatenate([passage.pop(0) for passage in rows]), self._multiply)
            for (matrix, scale_dtype), result in zip(matrices, results, strict=True):
                index = expert if matrix.ndim == 3 else ...
                fitted = compensator.quantise(matrix[index], scale_dtype)
                result.values[index] = fitted.values
                result.scales[index] = fitted.scales
        return results


def calibration_bytes(shapes: Sequence[tuple[int, ...]]) -> int:
    """Estimate the memory that calibration needs, from the shapes of the matrices in the model's layers."""
    in_layer = set(shapes)
    sizes = [math.prod(shape) for shape in in_layer]
    widest = max(map(max, in_layer))
    # A layer has about two matrices of each shape. Then come the copies of one, its Hessian and the activations.
    return 4 * (2 * sum(sizes) + 3 * max(sizes) + widest**2 + 5 * widest * MOST_TOKENS)


def _rows_by_expert(product: Product, values: Values) -> list[Array]:
    activations = values[str(product.activations.name)]
    if not np.isfinite(activations).all():
        raise KvplugError(f"On the calibration text, {product.weight.data.name} gets inputs that are not finite.")
    if product.counts is None:
        return [activations.reshape(-1, activations.shape[-1])]
    return [rows[:count].copy() for rows, count in zip(activations, values[str(product.counts.name)], strict=True)]


def _empty(shape: tuple[int, ...], scale_dtype: DType) -> QuantisedMatrix:
    *stack, inputs, outputs = shape
    scales = np.empty((*stack, inputs // BLOCK_SIZE, outputs), scale_dtype)
    return QuantisedMatrix(np.empty(shape, INT4), scales, BLOCK_SIZE)


def _relative_error(found: Array, expected: Array) -> float:
    """Return the mean over the tokens, so that the few with massive activations count no more than the others."""
    errors = np.square(found - expected, dtype=np.float64).sum(axis=-1)
    sizes = np.square(expected, dtype=np.float64).sum(axis=-1)
    return float(np.mean(errors / np.where(sizes > 0, sizes, 1)))
