"""Is a model right? Its kernels against standard ONNX ops, and its logits against those kept from its source."""

from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from kvplug.errors import KvplugError
from kvplug.folder import SOURCE_LOGITS, is_model_folder
from kvplug.ort.model import OrtModel
from kvplug_cli.polygraphy import KvplugLoweredRunner, KvplugOrtRunner, StepLoader
from kvplug_cli.polygraphy.steps import KINDS
from kvplug_export.onnx_files import load_model, node_attributes, our_nodes
from kvplug_export.probe import Probe


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    compared: int
    largest_error: float | None
    different: list[str]


def compare_with_lowered(model: Path, reference: Path, atol: float, rtol: float, seed: int) -> list[Check]:
    """One check for each kind of step, over every output."""
    if not our_nodes(load_model(model)):
        raise KvplugError(f"{model} has none of kvplug's ops. A lowered model can be the --reference.")
    runners = [KvplugOrtRunner(model, name="kvplug-ort"), KvplugLoweredRunner(reference, name="lowered")]
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), np.errstate(all="ignore"):
            results = Comparator.run(runners, data_loader=StepLoader(model, seed=seed))
            names, reference_names = (set(steps[0].keys()) for steps in results.values())
            if odd := names ^ reference_names:
                raise KvplugError(f"Only one of the model and the reference has the output {min(odd)}.")
            compare = SimpleCompareFunc(atol=atol, rtol=rtol, infinities_compare_equal=True)
            verdicts = [compare(ours, lowered) for ours, lowered in zip(*results.values(), strict=True)]
    except PolygraphyException as error:
        raise KvplugError(str(error)) from error
    return [
        Check(
            name=kind,
            against="lowered",
            compared=len(verdict),
            largest_error=float(np.max([getattr(output, "max_absdiff", np.nan) for output in verdict.values()])),
            different=[name for name, output in verdict.items() if not output],
        )
        for kind, verdict in zip(KINDS, verdicts, strict=True)
    ]


def compare_with_source(model: Path) -> list[Check]:
    """A wrong attribute is lowered faithfully, so only these checks, or another reference, can see it.

    There are none for a model that is not in the folder of an export.
    """
    if not is_model_folder(folder := model.parent):
        return []
    probe, ours = Probe.read(folder / SOURCE_LOGITS), OrtModel(folder, file=model.name)
    error = probe.largest_error(ours)
    # No short sequence shows a wrong window of 4,096.
    found, exported = node_attributes(load_model(model)), ours.manifest.node_attributes
    changed = [
        f"attribute {name} of kvplug node {index}"
        for index, (now, then) in enumerate(zip_longest(found, exported, fillvalue=dict[str, object]()))
        for name in sorted(now.keys() | then.keys())
        if now.get(name) != then.get(name)
    ]
    return [
        Check("sequences", "source", 1, error, [] if error <= probe.tolerance else ["logits"]),
        Check("attributes", "source", len(found), None, changed),
    ]
