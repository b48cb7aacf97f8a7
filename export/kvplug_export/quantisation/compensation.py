"""Rounding to int4 with error compensation: GPTQ in activation order, with the scales fixed beforehand.

For inputs X and a matrix's errors E, the outputs are off by |XE|^2 = |L'E|^2, where LL' = X'X is the Hessian. L is
triangular, so each row of E, from the last to the first, can cancel what the rows after it left. No inverse is needed.
"""

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array, DType
from kvplug.graph.toolkit import FLOAT
from kvplug.ort.session import quiet_options, stock_session
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix
from kvplug_export.quantisation.rounding import BLOCK_SIZE, INT4_BLOCKS, reciprocal, search_scales
from kvplug_export.threads import session_threads

PANEL = 256  # columns of the Hessian that are computed and factored at a time
LEAF = 16  # rows that pass their errors on one by one; a power of two
STRIP = 32  # tokens that are transposed at a time


class Multiplier:
    """Multiplies float32 matrices in ONNX Runtime, since NumPy's threads cannot be limited once it is loaded."""

    def __init__(self) -> None:
        node = ir.node("MatMul", [ir.val("left", FLOAT), ir.val("right", FLOAT)], outputs=[ir.val("result", FLOAT)])
        graph = ir.Graph(node.inputs, node.outputs, nodes=[node], opset_imports={"": 21}, name="multiply")  # type: ignore[arg-type]
        options = quiet_options(session_threads())
        options.enable_cpu_mem_arena = False
        self._session = stock_session(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString(), options)

    def __call__(self, left: Array, right: Array) -> Array:
        inputs = {"left": np.ascontiguousarray(left), "right": np.ascontiguousarray(right)}
        result: Array = self._session.run(None, inputs)[0]
        return result


class Compensator:
    """Quantises the matrices that multiply one set of activations."""

    def __init__(self, activations: Array, multiply: Multiplier) -> None:
        """Take `[tokens, inputs]`. With few tokens, as for a rare expert, it tends to plain rounding."""
        self._multiply = multiply
        tokens, inputs = activations.shape
        squares = np.einsum("ij,ij->j", activations, activations)
        # An input that the text left near zero may not be so in other text.
        floor = (0.01 + 8 / max(tokens, 1)) * np.median(squares) + 1e-9 * squares.max()
        self._importance = squares + (floor or 1)
        self._order = np.argsort(squares, kind="stable")
        # Each input is damped by its own size. The usual share of the mean would drown all but the massive
        # activations of a sequence's first token, and leaving that token out spoils the matrices that make those.
        damping = 0.1 + 0.5 * inputs / max(tokens, 1)
        diagonal = (1 + damping) * self._importance
        self._factor = self._cholesky(_by_input(activations, self._order), diagonal[self._order])
        self._factor /= self._factor.diagonal().copy()

    def quantise(self, matrix: Array, scale_dtype: DType) -> QuantisedMatrix:
        scales = search_scales(matrix, self._importance, scale_dtype)
        steps = scales.astype(np.float32)
        inverse_steps = reciprocal(steps)
        values = np.empty(matrix.shape, np.int8)
        # A row holds the correction that it is due until it is rounded, and its error from then on.
        errors = np.zeros_like(matrix)

        for start in reversed(range(0, len(matrix), LEAF)):
            stop = min(start + LEAF, len(matrix))
            for place in reversed(range(start, stop)):
                row = self._order[place]
                correction = np.einsum("i,ij->j", self._factor[place:stop, place], errors[place:stop])
                rounded = INT4_BLOCKS.nearest((matrix[row] + correction) * inverse_steps[row // BLOCK_SIZE])
                values[row] = rounded
                errors[place] = matrix[row] - rounded * steps[row // BLOCK_SIZE]
            # As in a binary tree, a subtree that is now complete corrects its left sibling in one product.
            size = start & -start  # the largest power of two that divides it
            if size:
                done = slice(start, start + size)
                sibling = slice(start - size, start)
                errors[sibling] += self._multiply(self._factor[done, sibling].T, errors[done])
        return QuantisedMatrix(values.astype(INT4), scales, BLOCK_SIZE)

    def _cholesky(self, inputs: Array, diagonal: Array) -> Array:
        """Factor the Hessian of `[inputs, tokens]`, with this diagonal. NumPy's own needs six times the memory."""
        factor = np.zeros((len(inputs), len(inputs)), np.float32)
        for start in range(0, len(inputs), PANEL):
            own = slice(start, start + PANEL)
            panel = self._multiply(inputs[start:], inputs[own].T)
            np.fill_diagonal(panel, diagonal[own])
            panel -= self._multiply(factor[start:, :start], factor[own, :start].T)
            corner = np.linalg.cholesky(panel[:PANEL].astype(np.float64))
            factor[start:, own] = self._multiply(panel, np.linalg.inv(corner).T.astype(np.float32))
        return factor


def _by_input(activations: Array, order: Array) -> Array:
    """Return `activations.T[order]`. Done in one go, that misses the cache for each element."""
    rows = np.empty(activations.shape[::-1], np.float32)
    for start in range(0, len(activations), STRIP):
        rows[:, start : start + STRIP] = activations[start : start + STRIP].take(order, axis=1).T
    return rows
