"""What a step asks of each row of its logits, and what it gets back."""

from collections.abc import Sequence
from typing import NamedTuple

from kvplug.dtypes import Array
from kvplug.ops.schema import INT32_MAX


class RowSettings(NamedTuple):
    """How to sample from one row of logits. By default, greedily."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    # The row's random numbers depend on these two alone: 64 bits for its sequence, and the new token's position.
    key: int = 0
    position: int = 0
    vocab_size: int = INT32_MAX  # logits past this are ignored
    top_two: bool = False  # instead of a draw, the two likeliest tokens and their probabilities at temperature 1
    needs_logits: bool = False  # instead of a token, the row itself


class Sample(NamedTuple):
    """The token that a device sampled from a row."""

    token: int
    max_logit: float  # NaN if the row has one. Unless it is finite, no token could be sampled.
    # These are 0 without `top_two`.
    probability: float = 0.0
    second_token: int = 0
    second_probability: float = 0.0


RowResult = Sample | Array  # an array is the row's logits, for the host to sample from
StepResults = Sequence[RowResult] | Array  # one for each row, which the rows of an array are too
