"""How far a rewrite may be from its source: as far as the source's own rounding moves it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug_export.finishing import largest_error
from kvplug_export.probe import Probe, rerouted, unstable_among
from kvplug_export.rewriting.original import Original

# Other steps alone may flip no rounding at all, where another order of sums would. So to measure a graph's noise, its
# cache also gets an error of a few roundings of float16.
DISTURBANCE = 2**-10
# These only show which rows are unstable. A near tie that one sign leaves alone, the other tips.
FURTHER = (2**-8, -(2**-8), -(2**-10), 2**-6, -(2**-6))


class Verdict(NamedTuple):
    passed: bool
    error: float  # the largest of all, or of the rows that failed
    tolerance: float
    unstable_positions: int = 0  # the source's, if any had to be let off the tolerance


class SelfCheck:
    def __init__(self, original: Original, file: Path, sequences: Sequence[Array]) -> None:
        """This runs the source, and lets go of it."""
        self._original, self._file = original, file
        logits = original.tail_logits(file, sequences)
        self.probe = self._exact = Probe(sequences, np.arange(logits.shape[1]), logits)
        if original.rounding.any:
            self._noise = self._disturbed(DISTURBANCE)
            usual = np.delete(self._noise, rerouted(self._noise, len(logits)))
            self.probe = replace(self._exact, plain_error=float(usual.max()), may_reroute=True)

    def judge(self, folder: Path) -> Verdict:
        error, tolerance = largest_error(self._exact, folder), self.probe.tolerance
        if error <= tolerance or not self.probe.may_reroute:
            return Verdict(error <= tolerance, error, tolerance)
        if not (usual := largest_error(self.probe, folder)) <= tolerance:
            return Verdict(False, usual, tolerance)
        return self._judge_worst_tenth(folder, error)

    def _judge_worst_tenth(self, folder: Path, error: float) -> Verdict:
        """These are held to the noise of the source's worst stable row. Only an unstable one may be further off."""
        unstable = unstable_among(self._noise)
        probe = replace(self._exact, plain_error=float(np.delete(self._noise, unstable).max()))
        if error <= probe.tolerance:
            return Verdict(True, error, probe.tolerance)
        stable_error = error
        for noise in chain([self._noise], map(self._disturbed, FURTHER)):
            if len(unstable := sorted({*probe.unstable_rows, *unstable_among(noise)})) > len(probe.unstable_rows):
                probe = replace(probe, unstable_rows=unstable)
                if (stable_error := largest_error(probe, folder)) <= probe.tolerance:
                    return Verdict(True, error, probe.tolerance, len(unstable))
        return Verdict(False, stable_error, probe.tolerance)

    def _disturbed(self, disturbance: float) -> Array:
        """How far each row moves."""
        again = self._original.tail_logits(self._file, self._exact.sequences, disturbance)
        return np.asarray(np.abs(again - self._exact.logits).max(axis=1))
