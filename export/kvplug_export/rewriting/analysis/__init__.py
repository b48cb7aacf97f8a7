"""Working out what the source graph does, by running small steps through it without its weights.

A `Trace` is one such step. `Steps` compares several, to tell what is constant from what depends on the step's length,
the past's length or the tokens.
"""

from kvplug_export.rewriting.analysis.context import table_limit
from kvplug_export.rewriting.analysis.declarations import dims, dtype_of
from kvplug_export.rewriting.analysis.interface import Cache, Interface, read_interface
from kvplug_export.rewriting.analysis.mixing import check_keeps_tokens_apart, token_axis
from kvplug_export.rewriting.analysis.states import State
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin, StepFailure, Trace

__all__ = [
    "Cache",
    "Interface",
    "Origin",
    "State",
    "StepFailure",
    "Steps",
    "Trace",
    "check_keeps_tokens_apart",
    "dims",
    "dtype_of",
    "read_interface",
    "table_limit",
    "token_axis",
]
