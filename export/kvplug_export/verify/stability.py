"""Telling from the reference runs alone whether some steps can judge a back end."""

from collections.abc import Sequence

from kvplug.model.spec import LOGITS
from kvplug_export.verify.outputs import ExpectedOutput
from kvplug_export.verify.policy import outliers


def is_unstable(expected: Sequence[ExpectedOutput]) -> bool:
    """Return whether a token of the steps magnifies rounding, other than by choosing another expert.

    A token on the edge of becoming an attention sink does, and moves every later row with it. One run of the noise
    then says little about the next, so such steps could fail a right kernel or pass a wrong one.
    """
    logits = [output for output in expected if output.name == LOGITS and not len(output.rerouted)]
    return any(outliers(output.noise) for output in logits if output.noise.max(initial=0) > output.atol)
