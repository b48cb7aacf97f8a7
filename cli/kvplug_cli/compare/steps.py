"""Whether the kernels compute what the graph says: random steps on each back end, beside standard ONNX ops."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir
from polygraphy.comparator import Comparator
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from kvplug.dtypes import FLOAT32, Array
from kvplug.errors import KvplugError
from kvplug.model.spec import decode_state_name
from kvplug_cli.compare.backends import Compared
from kvplug_cli.polygraphy import KvplugLoweredRunner, StepLoader
from kvplug_cli.polygraphy.runners import InPlaceRunner, ReferenceRunner
from kvplug_export.io.onnx_files import load_model, our_nodes
from kvplug_export.precision.baseline import precision_of, to_float32, to_plain_run
from kvplug_export.verify import perturbations
from kvplug_export.verify.checks import Check
from kvplug_export.verify.outputs import ExpectedOutput, judge_step
from kvplug_export.verify.random_steps import KINDS
from kvplug_export.verify.stability import is_unstable

# The reference runs: the expected outputs, then those that show how far rounding moves them.
EXPECTED = "expected"
BASELINE = "low-precision baseline"
PERTURBED = "perturbed"
FLIPPED = "near ties flipped"
REROUTED = "rerouted"
DRAWS = 3  # of the steps' text, at most

Results = Mapping[str, Sequence[Mapping[str, Array]]]  # each runner's outputs in each step


def layer_of(output: str) -> int | None:
    """Return the layer whose cache this output is, if it is one."""
    place = decode_state_name(output)
    return place[1] if place else None


def compare_with_lowered(
    model: Path, reference: Path, backends: Mapping[str, Compared], atol: float, rtol: float, seed: int
) -> list[Check]:
    """Return one check for each back end and kind of step, over every output."""
    loaded = load_model(model)
    if not our_nodes(loaded):
        raise KvplugError(f"{model} has none of kvplug's ops. A lowered model can be the --reference.")
    references = _reference_runners(loaded, reference)
    limits = next((backend.limits for backend in backends.values() if backend.limits), None)
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), np.errstate(all="ignore"):
        try:
            loader = iter(StepLoader(model, seed=seed, iterations=DRAWS * len(KINDS)).within(limits))
            for _ in range(DRAWS):
                feeds = list(islice(loader, len(KINDS)))
                expected = _expected_outputs(loaded, feeds, _run(references, feeds), atol, rtol)
                if not is_unstable(expected):
                    break
            results = _run([backend.runner for backend in backends.values()], feeds)
        except PolygraphyException as error:
            raise KvplugError(str(error)) from error
    for run in results.values():
        if odd := run[0].keys() ^ {output.name for output in expected}:
            raise KvplugError(f"Only one of the model and the reference has the output {min(odd)}.")

    against = "lowered" if precision_of(loaded) == FLOAT32 else "upcast"
    return [
        Check.of(kind, against, backend, len(expected), judge_step(expected, step, results[backend][step]))
        for backend in backends
        for step, kind in enumerate(KINDS)
    ]


def _run(runners: Sequence[InPlaceRunner], feeds: Sequence[Mapping[str, Array]]) -> Results:
    runs = Comparator.run(runners, data_loader=feeds)
    return {name: [dict(step.items()) for step in run] for name, run in runs.items()}


def _expected_outputs(
    model: ir.Model, feeds: Sequence[Mapping[str, Array]], results: Results, atol: float, rtol: float
) -> list[ExpectedOutput]:
    tokens = [len(feed["input_ids"]) if "input_ids" in feed else None for feed in feeds]
    flips = perturbations.cache_steps(model) if perturbations.rounds_coarsely(model) else {}
    expected = []
    for name in sorted(results[EXPECTED][0], key=_order):
        absolute, relative = flips.get(name, (0, 0))
        output = ExpectedOutput(name, _steps(results[EXPECTED], name), tokens, atol + absolute, max(rtol, relative))
        noise = [_steps(results[run], name) for run in (BASELINE, PERTURBED, FLIPPED) if run in results]
        rerouted = [_steps(results[run], name) for run in (REROUTED, FLIPPED) if run in results]
        expected.append(output.allowing_for(noise, rerouted))
    return expected


def _reference_runners(model: ir.Model, reference: Path) -> list[InPlaceRunner]:
    """Return the runner of the expected outputs, and those that show how far rounding moves them."""
    runners: list[InPlaceRunner] = [KvplugLoweredRunner(reference, EXPECTED)]
    if precision_of(model) != FLOAT32:
        runners = [ReferenceRunner(reference, EXPECTED, to_float32), ReferenceRunner(reference, BASELINE, to_plain_run)]
    if perturbations.rounds_coarsely(model):
        passes = (_upcast, perturbations.perturb, perturbations.round_activations)
        runners.append(ReferenceRunner(reference, PERTURBED, *passes))
    if perturbations.routers(model):
        name, lead = (REROUTED, perturbations.ANY_LEAD) if len(runners) > 1 else (FLIPPED, perturbations.NEAR_TIE)
        runners.append(ReferenceRunner(reference, name, _upcast, partial(perturbations.reroute, lead=lead)))
    return runners


def _upcast(model: ir.Model) -> None:
    """Upcast a 16-bit model. A float32 one keeps its caches, however narrow they are."""
    if precision_of(model) != FLOAT32:
        to_float32(model)


def _steps(run: Sequence[Mapping[str, Array]], name: str) -> list[Array]:
    return [outputs[name] for outputs in run]


def _order(output: str) -> float:
    return math.inf if (layer := layer_of(output)) is None else layer
