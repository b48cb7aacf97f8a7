"""From an ONNX language model to a model folder that has been checked against it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

from kvplug.errors import KvplugError, check_number
from kvplug.model.folder import Manifest
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.io.atomic import staged_folder
from kvplug_export.io.onnx_files import model_file, node_attributes
from kvplug_export.io.sidecars import Sidecars
from kvplug_export.pipeline import CheckFailed, finish, write_folder
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.rewriting.analysis.steps import SHORTEST_CONTEXT
from kvplug_export.rewriting.attention.layer import LayerReport
from kvplug_export.rewriting.conversion import convert
from kvplug_export.rewriting.source_file import check_output, load_source
from kvplug_export.verify.policy import unstable_rows
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.sequences import check_passages, sample_corpus

ASSUMED_CONTEXT = 32768
LONGEST_CONTEXT = 2**24  # past this, float32 cannot tell positions apart


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport]
    max_context: int
    context_assumed: bool  # neither the graph nor a file beside it gave one
    # These are None without the check.
    largest_logit_error: float | None = None
    tolerance: float | None = None
    unstable_positions: int | None = None  # where rounding moves the source's own logits far more than usual


def rewrite(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    max_context: int | None = None,
    check: bool = True,
    speculative: bool = False,
    kv_cache: str | None = None,
    weights: str | None = None,
    text: str | os.PathLike[str] | None = None,
    progress: Callable[[str], object] = lambda stage: None,
) -> Report:
    """Rewrite an ONNX decoder with a KV cache, given by its file or its folder, into the model folder `output`.

    `max_context` takes the place of the context length in the files beside it. With `check`, its logits are compared
    with the source's on stock ONNX Runtime. If they differ, or anything else fails, `output` stays as it was.
    `speculative`, `kv_cache`, `weights`, `text` and `progress` are as for `export`.
    """
    if max_context is not None:
        check_number("max_context", max_context, Integral, SHORTEST_CONTEXT, LONGEST_CONTEXT)
    quantisation = Quantisation(kv_cache, weights, text)
    if check or quantisation:
        runtime()
        selected_kernels()
    file, target = model_file(Path(model)), Path(output)
    check_output(file, target)
    with staged_folder(target) as folder:
        report, reference = _write_model(file, folder, max_context, check, bool(speculative), quantisation, progress)
        try:
            verdict = finish(folder, reference, quantisation, progress)
        except CheckFailed as error:
            remedy = _likely_cause(report) if error.verdict.failed else "--no-check skips the check."
            raise KvplugError(f"{file} cannot be rewritten: {error} {remedy}") from None
    if verdict is None:
        return report
    return replace(report, largest_logit_error=verdict.largest_error.value, tolerance=verdict.largest_error.limit)


def _write_model(
    file: Path,
    folder: Path,
    max_context: int | None,
    check: bool,
    speculative: bool,
    quantisation: Quantisation,
    progress: Callable[[str], object],
) -> tuple[Report, Reference | None]:
    progress("Reading the model")
    model, sidecars = load_source(file), Sidecars(file.parent)
    sidecars.text.write(folder)
    quantisation.check_text(folder)
    stated = max_context or sidecars.max_context
    progress("Rewriting its attention")
    try:
        found = convert(model, min(int(stated or ASSUMED_CONTEXT), LONGEST_CONTEXT), speculative)
    except KvplugError as error:
        raise KvplugError(f"{file} cannot be rewritten: {error}") from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # a damaged node can hold anything
        raise KvplugError(f"{file} is damaged, or has a form that kvplug cannot read: {error!r}") from error
    quantisation.check_type(found.caches[0].dtype)

    reference = None
    if check:
        progress("Running the source model")
        window = max(layer.window for layer in found.layers)
        passages = check_passages(sample_corpus(folder, found.vocab_size), found.max_context, window)
        try:
            reference = found.original.reference(file, passages, found.caches[0].dtype)
        except KvplugError as error:
            raise KvplugError(f"The rewrite cannot be checked (--no-check skips that). {error}") from error

    progress("Writing the model")
    manifest = Manifest(
        model_type=sidecars.model_type,
        layers=len(found.layers),
        heads=found.layers[0].heads,
        vocab_size=found.vocab_size,
        max_context=found.max_context,
        caches=found.caches,
        stop_tokens=sidecars.text.stop_tokens,
        node_attributes=node_attributes(model),
        special_tokens=sidecars.text.special_tokens,
        dtype=found.caches[0].dtype,
        speculative=speculative,
        checked=bool(check),
    )
    write_folder(folder, model, manifest)
    is_assumed = not stated and found.max_context == ASSUMED_CONTEXT
    unstable = None if reference is None else unstable_rows(reference)
    return Report(found.layers, found.max_context, is_assumed, unstable_positions=unstable), reference


def _likely_cause(report: Report) -> str:
    version = runtime().__version__
    is_old = tuple(map(int, version.split(".")[:2])) < (1, 24)
    if is_old and any(layer.window and layer.found.startswith("GroupQueryAttention") for layer in report.layers):
        return (
            f"ONNX Runtime {version} may be the cause: older releases let GroupQueryAttention see one key more than "
            "its local_window_size. Upgrade it."
        )
    return "It does something that kvplug does not reproduce."
