"""Reading the options that the fused recurrent ops share."""

from collections.abc import Mapping
from typing import TypeVar

import onnx_ir as ir

from kvplug.graph.toolkit import Refusal, attribute
from kvplug_export.rewriting.analysis import Origin, Steps

Meaning = TypeVar("Meaning")


def choice(node: ir.Node, name: str, meanings: Mapping[str, Meaning], default: str) -> Meaning:
    """Return what a string attribute means."""
    if (word := attribute(node, name, default)) not in meanings:
        raise Refusal(node, f"has the {name} '{word}', which kvplug does not reproduce.")
    return meanings[word]


def check_defaults(node: ir.Node, defaults: Mapping[str, int]) -> None:
    """Refuse the options that are only reproduced at their defaults."""
    for name, default in defaults.items():
        if (value := attribute(node, name, default)) != default:
            raise Refusal(node, f"has a {name} of {value}, and kvplug only reproduces {default}.")


def check_bounds(node: ir.Node, bounds: ir.Value, steps: Steps) -> None:
    """Refuse bounds of packed sequences that are not those of the step's one sequence."""
    if steps.origin(bounds) == Origin.TOKENS or any(
        trace.array(bounds).tolist() != [0, trace.tokens] for trace in steps.one_sequence.near
    ):
        raise Refusal(node, "is given bounds that are not those of the step's sequences.")
