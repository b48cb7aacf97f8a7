"""Measuring how far rounding alone moves the logits of a model folder."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from kvplug.backends.cpu import CpuModel
from kvplug.dtypes import FLOAT32
from kvplug.errors import KvplugError
from kvplug.graph.passes.experts import route_experts
from kvplug.graph.passes.upcast import upcast_activations
from kvplug.graph.toolkit import stored_weight
from kvplug.model.folder import MODEL, read_manifest
from kvplug.ort.session import UpcastWarning, create_cpu_session, quiet_options
from kvplug_export.io.onnx_files import load_model
from kvplug_export.precision.baseline import precision_of, round_results
from kvplug_export.threads import session_threads
from kvplug_export.verify import perturbations
from kvplug_export.verify.reference import Distances, Reference
from kvplug_export.verify.replay import replay
from kvplug_export.verify.sequences import Passage


def open_folder(folder: Path, file: str = MODEL, exact: bool = False) -> CpuModel:
    """Open a model folder, and leave its weights in their file. With `exact`, no product rounds its activations."""
    # The warning is for those who go on to use the model.
    with warnings.catch_warnings(action="ignore", category=UpcastWarning):
        return CpuModel(folder, session_threads(), file, streamed=True, exact=exact)


def rounds(model: ir.Model) -> bool:
    """Return whether the model rounds to less than float32 as it runs, so that two correct runs differ."""
    return precision_of(model) != FLOAT32 or perturbations.rounds_coarsely(model)


def own_reference(folder: Path, passages: Sequence[Passage]) -> Reference:
    """Record the model's own logits, with their noise in each type that a back end may compute it in."""
    reference = Reference.of(passages, replay(open_folder(folder), passages))
    file = folder / MODEL
    dtype = read_manifest(folder).dtype
    noise = {dtype: reference.distances(replay(open_changed(file, perturbations.perturb, rounded=True), passages))}
    if not np.isfinite(noise[dtype].error).all():
        raise KvplugError(f"The model overflows when it computes in {dtype}, as on a GPU. Use a wider type.")
    if dtype == "bfloat16":  # which the CPU provider computes in float32
        noise["float32"] = reference.distances(replay(open_changed(file, perturbations.perturb), passages))
    if perturbations.routers(load_model(file)):
        reference = replace(reference, rerouted=run_rerouted(folder, reference, perturbations.ANY_LEAD))
    return replace(reference, noise=noise)


def run_rerouted(folder: Path, reference: Reference, lead: float) -> Distances:
    model = open_changed(folder / MODEL, partial(perturbations.reroute, lead=lead))
    return reference.distances(replay(model, reference.passages))


def open_changed(file: Path, *passes: Callable[[ir.Model], None], rounded: bool = False) -> CpuModel:
    """Open a folder's model, upcast to float32 and changed by the passes. Its caches keep their type.

    With `rounded`, each activation is then rounded to the type that it had. Nothing is written.
    """
    model = load_model(file)
    route_experts(model)
    types = upcast_activations(model)
    for apply in passes:
        apply(model)
    if rounded:
        # A weight must keep its stored form, or the session would hold all of it in float32.
        round_results(model, {value: dtype for value, dtype in types.items() if not stored_weight(value)})
    session = create_cpu_session(file, quiet_options(session_threads()), streamed=True, edited=model)
    return CpuModel(file.parent, file=file.name, session=session)
