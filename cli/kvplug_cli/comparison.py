"""Is a model right on each back end? Against standard ONNX ops, and against the logits kept from its source."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from kvplug.dtypes import FLOAT32
from kvplug.errors import KvplugError
from kvplug.folder import SOURCE_LOGITS, is_model_folder, read_manifest
from kvplug_cli.compared import Compared
from kvplug_cli.polygraphy import KvplugLoweredRunner, StepLoader
from kvplug_cli.polygraphy.runners import NudgedRunner, PlainRunner, UpcastRunner
from kvplug_cli.polygraphy.steps import KINDS
from kvplug_export.narrowing import routers
from kvplug_export.onnx_files import load_model, node_attributes, our_nodes
from kvplug_export.precision import precision_of
from kvplug_export.probe import Probe, rerouted
from kvplug_export.quantisation.noise import cache_steps, rounds_coarsely

EXPECTED, PLAIN, NUDGED = "expected", "plain", "nudged"


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    backend: str | None
    compared: int
    largest_error: float | None
    different: list[str]  # in the order in which the model computes them


def layer_of(output: str) -> int | None:
    match = re.fullmatch(r"\w+_cache\.(\d+)\.out", output)
    return int(match[1]) if match else None


def compare_with_lowered(
    model: Path, reference: Path, backends: Mapping[str, Compared], atol: float, rtol: float, seed: int
) -> list[Check]:
    """One check for each back end and kind of step, over every output."""
    loaded = load_model(model)
    if not our_nodes(loaded):
        raise KvplugError(f"{model} has none of kvplug's ops. A lowered model can be the --reference.")
    is_narrow, is_coarse = precision_of(loaded) != FLOAT32, rounds_coarsely(loaded)
    references = [UpcastRunner(reference, EXPECTED), PlainRunner(reference, PLAIN)] if is_narrow else []
    runners = [
        *(backend.runner for backend in backends.values()),
        *(references or [KvplugLoweredRunner(reference, EXPECTED)]),
        *([NudgedRunner(reference, NUDGED)] if is_coarse else []),
    ]
    limits = next((backend.limits for backend in backends.values() if backend.limits), None)
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), np.errstate(all="ignore"):
            feeds = list(StepLoader(model, seed=seed).within(limits))
            results = dict(Comparator.run(runners, data_loader=feeds).items())
            expected = results[EXPECTED]
            for name in backends:
                if odd := set(results[name][0].keys()) ^ set(expected[0].keys()):
                    raise KvplugError(f"Only one of the model and the reference has the output {min(odd)}.")
            if (is_narrow or is_coarse) and routers(loaded.graph):
                # In the runs that measure the noise too, where one such row would excuse any fault.
                for name in results.keys() - {EXPECTED}:
                    for found, exact, feed in zip(results[name], expected, feeds, strict=True):
                        _excuse_rerouted(found, exact, len(feed.get("input_ids", ())))
            allowed = {name: atol + 2 * _noise(results, name) for name in expected[0].keys()}  # noqa: SIM118
            shares = dict.fromkeys(allowed, rtol)
            for name, (step, share) in cache_steps(loaded).items() if is_coarse else ():
                allowed[name], shares[name] = allowed[name] + step, max(rtol, share)
            compare = SimpleCompareFunc(atol=allowed, rtol=shares, infinities_compare_equal=True)
            verdicts = {name: [*map(compare, results[name], expected)] for name in backends}
    except PolygraphyException as error:
        raise KvplugError(str(error)) from error
    return [
        Check(
            name=kind,
            against="upcast" if is_narrow else "lowered",
            backend=backend,
            compared=len(verdict),
            largest_error=float(np.max([getattr(output, "max_absdiff", np.nan) for output in verdict.values()])),
            different=sorted((name for name, output in verdict.items() if not output), key=_order),
        )
        for backend, steps in verdicts.items()
        for kind, verdict in zip(KINDS, steps, strict=True)
    ]


def compare_with_source(model: Path, backends: Mapping[str, Compared]) -> list[Check]:
    """A wrong attribute is lowered faithfully, so only these checks, or another reference, can see it.

    There are none for a model that is not in the folder of an export, or was rewritten without a check.
    """
    if not is_model_folder(folder := model.parent) or not read_manifest(folder).checked:
        return []
    probe = Probe.read(folder / SOURCE_LOGITS)
    errors = {name: probe.largest_error(backend.model()) for name, backend in backends.items()}
    # No short sequence shows a wrong window of 4,096.
    found, exported = node_attributes(load_model(model)), read_manifest(folder).node_attributes
    changed = [
        f"attribute {name} of kvplug node {index}"
        for index, (now, then) in enumerate(zip_longest(found, exported, fillvalue=dict[str, object]()))
        for name in sorted(now.keys() | then.keys())
        if now.get(name) != then.get(name)
    ]
    sequences = [
        Check("sequences", "source", name, 1, error, [] if error <= probe.tolerance else ["logits"])
        for name, error in errors.items()
    ]
    return [*sequences, Check("attributes", "source", None, len(found), None, changed)]


def _excuse_rerouted(found: Any, exact: Any, tokens: int) -> None:
    """A token has one row: `[heads, size]` of a cache, or `[vocabulary]` of the logits."""
    for name in found.keys():  # noqa: SIM118
        array = found[name].copy()
        rows, wanted = (each.reshape(-1, math.prod(array.shape[array.ndim // 2 :])) for each in (array, exact[name]))
        excused = rerouted(np.abs(rows.astype(np.float64) - wanted).max(axis=1), min(tokens, len(rows)))
        rows[excused] = wanted[excused]
        found[name] = array


def _noise(results: Mapping[str, Sequence[Any]], output: str) -> float:
    """Over all the steps, since a decode step alone has too few values to show it."""
    pairs = [pair for run in (PLAIN, NUDGED) for pair in zip(results.get(run, ()), results[EXPECTED], strict=False)]
    differences = [np.abs(plain[output].astype(np.float64) - exact[output]) for plain, exact in pairs]
    return max((float(difference[np.isfinite(difference)].max(initial=0)) for difference in differences), default=0)


def _order(output: str) -> float:
    return math.inf if (layer := layer_of(output)) is None else layer
