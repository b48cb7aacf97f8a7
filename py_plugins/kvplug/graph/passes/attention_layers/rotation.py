"""Recognising RoPE, in either pairing of columns and over all or the start of a head."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.passes.attention_layers.origins import Origins, Unmatched, flat_indices, require
from kvplug.graph.toolkit import kind, present, producer_of
from kvplug.ops.fused.attention_layer import rotary_pairs


class Table(NamedTuple):
    """A factor for each token and rotated column: these columns of `leaf`, seen as `[tokens, width]`, times `signs`."""

    leaf: ir.Value
    dtype: ir.DataType
    width: int
    columns: tuple[int, ...]
    signs: tuple[int, ...]


class Rotation(NamedTuple):
    size: int
    interleaved: int
    cos: Table
    sin: Table


class Term(NamedTuple):
    """For each element, a product of one element of the rows and one of a table, which has the product's sign."""

    rows: Array
    factors: Array


def match_rotation(origins: Origins, codes: Array) -> tuple[Rotation, Array]:
    """Match `[tokens, heads, size]` as rotated rows. Return the rotation, and the codes of the rows before it."""
    sums = [leaf for leaf in origins.leaves(codes) if _is_sum_of_products(origins, leaf)]
    require(sums)
    is_rotated = np.any([origins.is_from(codes, leaf) for leaf in sums], axis=0)
    size = int(is_rotated[0, 0].sum())
    require(size % 2 == 0 and (is_rotated == (np.arange(codes.shape[2]) < size)).all())
    first, second = (_term(origins, codes[..., :size], position) for position in range(2))
    for interleaved in (0, 1):
        with suppress(Unmatched):
            partners, signs = rotary_pairs(size, interleaved)
            # Both columns of a pair read the same two elements, and the pair's first column owns the earlier one.
            owns_first = (first.rows < second.rows) == (signs < 0)
            own, other = Term(*np.where(owns_first, first, second)), Term(*np.where(owns_first, second, first))
            require((other.rows == own.rows[..., partners]).all())
            rotation = Rotation(size, interleaved, _table(origins, own.factors), _table(origins, signs * other.factors))
            return rotation, np.concatenate([own.rows, codes[..., size:]], axis=2)
    raise Unmatched


def _is_sum_of_products(origins: Origins, leaf: ir.Value) -> bool:
    if kind(leaf.producer()) not in ("Add", "Sub"):
        return False
    terms = [term for operand in present(producer_of(leaf).inputs) for term in origins.leaves(origins.of(operand))]
    return all(kind(term.producer()) == "Mul" for term in terms)


def _term(origins: Origins, sums: Array, position: int) -> Term:
    """Return the first or the second of the two products that each of these sums adds."""
    products = np.empty_like(sums)
    for leaf in origins.leaves(sums):
        node = producer_of(leaf)
        at = origins.is_from(sums, leaf)
        sign = -1 if position and kind(node) == "Sub" else 1
        products[at] = sign * np.sign(sums[at]) * origins.through(sums[at], present(node.inputs)[position])
    term = Term(np.empty_like(sums), np.empty_like(sums))
    for leaf in origins.leaves(products):
        at = origins.is_from(products, leaf)
        # The table is the operand that the heads share. With one head, it is taken to be the second.
        operands = sorted(present(producer_of(leaf).inputs), key=lambda value: -math.prod(origins.shape(value)))
        rows, factors = (origins.through(products[at], operand) for operand in operands)
        term.rows[at] = np.abs(rows)
        term.factors[at] = np.sign(products[at]) * np.sign(rows) * factors
    return term


def _table(origins: Origins, factors: Array) -> Table:
    tokens = len(factors)
    leaf = origins.leaf(factors)
    width, rest = divmod(math.prod(origins.shape(leaf)), tokens)
    columns, signs = flat_indices(factors[0, 0]), np.sign(factors[0, 0])
    require(not rest and columns.max() < width)
    require((flat_indices(factors) == width * np.arange(tokens)[:, None, None] + columns).all())
    require((np.sign(factors) == signs).all())
    return Table(leaf, origins.dtype(leaf), width, tuple(columns.tolist()), tuple(signs.tolist()))
