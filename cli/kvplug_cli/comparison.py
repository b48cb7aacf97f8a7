"""Is a model right? Its kernels against standard ONNX ops, and its logits against those kept from its source."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from kvplug.errors import KvplugError
from kvplug.folder import MODEL, SOURCE_LOGITS
from kvplug.ort.model import OrtModel
from kvplug_cli.polygraphy import KvplugLoweredRunner, KvplugOrtRunner, StepLoader
from kvplug_cli.polygraphy.steps import KINDS
from kvplug_export.probe import Probe


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    outputs: int
    largest_error: float
    failed_outputs: list[str]


def compare_with_lowered(model: Path, reference: Path, atol: float, rtol: float, seed: int) -> list[Check]:
    """One check for each kind of step, over every output."""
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
            outputs=len(verdict),
            largest_error=float(np.max([getattr(output, "max_absdiff", np.nan) for output in verdict.values()])),
            failed_outputs=[name for name, output in verdict.items() if not output],
        )
        for kind, verdict in zip(KINDS, verdicts, strict=True)
    ]


def compare_with_source(model: Path) -> list[Check]:
    """A wrong attribute is lowered faithfully, so only this check, or another reference, can see it."""
    if model.name != MODEL or not (kept := model.with_name(SOURCE_LOGITS)).exists():
        return []
    probe = Probe.read(kept)
    error = probe.largest_error(OrtModel(model.parent))
    return [Check("sequences", "source", 1, error, [] if error <= probe.tolerance else ["logits"])]
