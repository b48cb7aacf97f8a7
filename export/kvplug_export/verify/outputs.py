"""Judging every output of a few steps, caches included, by the outputs of a reference model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvplug.dtypes import Array
from kvplug_export.verify.policy import Verdict, doubt_about, judge_errors, usual_limit, value_range
from kvplug_export.verify.reference import largest_magnitude, logit_errors

Run = Sequence[Array]  # one output, in each step


@dataclass(frozen=True)
class ExpectedOutput:
    name: str
    steps: Run
    tokens: Sequence[int | None]  # in each step, if the model says
    atol: float
    rtol: float
    # Row errors over all the steps, since a decode step alone has too few rows to show them.
    noise: Array = field(default_factory=lambda: np.zeros(0))
    rerouted: Array = field(default_factory=lambda: np.zeros(0))

    def allowing_for(self, noise: Sequence[Run], rerouted: Sequence[Run]) -> "ExpectedOutput":
        """Return a copy that allows for the errors of these other correct runs."""
        return replace(self, noise=self._pooled(noise), rerouted=self._pooled(rerouted))

    def row_errors(self, step: int, found: Array, rtol: float) -> Array:
        """Return the largest error in each token's row, leaving out the values that need `rtol` to pass."""
        expected = self.steps[step].astype(np.float64)
        if found.shape != expected.shape:
            return np.array([np.inf])
        with np.errstate(invalid="ignore"):
            if self.name == "logits":
                errors = logit_errors(found, expected, largest_magnitude(expected))
            else:
                errors = np.where(found == expected, 0, np.abs(found - expected))
            is_close = np.isfinite(expected) & (errors <= rtol * np.abs(expected))
        errors = np.where(is_close & (errors > self.atol), 0, errors)
        # A row is `[heads, size]` of a cache, or `[vocabulary]` of the logits. A step writes few of a cache's rows.
        rows = errors.reshape(-1, math.prod(errors.shape[errors.ndim // 2 :]) or 1).max(axis=1, initial=0)
        return np.sort(rows)[::-1][: self.tokens[step]]

    def _pooled(self, runs: Sequence[Run]) -> Array:
        errors = np.concatenate([[], *(self.row_errors(*each, rtol=0) for run in runs for each in enumerate(run))])
        return np.asarray(errors[np.isfinite(errors)])


def judge_step(expected: Sequence[ExpectedOutput], step: int, found: Mapping[str, Array]) -> Verdict:
    measures = []
    for output in expected:
        errors = output.row_errors(step, found[output.name], output.rtol)
        measures += judge_errors(output.name, errors, output.noise, output.rerouted, output.atol)
    # A language model's caches start out random, so only its logits can show that it computes anything.
    telling = [output for output in expected if output.name == "logits"] or expected
    doubts = [_doubt(output, step) for output in telling]
    return Verdict(measures, doubts[0] if all(doubts) else "")


def _doubt(output: ExpectedOutput, step: int) -> str:
    span = max(float(value_range(output.steps[step].astype(np.float64))), 0)
    return doubt_about(usual_limit(output.noise, output.atol + output.rtol * span), span)
