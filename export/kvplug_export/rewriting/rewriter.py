"""From an ONNX language model to a model folder that has been checked against it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

from kvplug.errors import KvplugError, check_number
from kvplug.folder import Manifest
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.atomic import staged_folder
from kvplug_export.finishing import write_folder
from kvplug_export.io.sidecars import Sidecars
from kvplug_export.onnx_files import model_file, node_attributes
from kvplug_export.probe import probe_sequences
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.rewriting.conversion import convert
from kvplug_export.rewriting.layer import LayerReport
from kvplug_export.rewriting.self_check import SelfCheck
from kvplug_export.rewriting.source_file import check_output, load_source
from kvplug_export.rewriting.steps import SHORTEST_CONTEXT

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
    unstable_positions: int | None = None  # the source's, if any had to be let off the tolerance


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
        report, self_check = _write_model(file, folder, max_context, check, bool(speculative), quantisation, progress)
        if self_check is not None:
            progress("Checking the result against its source")
            passed, error, tolerance, unstable = self_check.judge(folder)
            if not passed:
                raise KvplugError(
                    f"{file} cannot be rewritten: the result's logits differ from its own by {error:.3g}, and at most "
                    f"{tolerance:.3g} is allowed. {_likely_cause(report)}"
                )
            report = replace(report, largest_logit_error=error, tolerance=tolerance, unstable_positions=unstable)
        quantisation.apply(folder, progress)
    return report


def _write_model(
    file: Path,
    folder: Path,
    max_context: int | None,
    check: bool,
    speculative: bool,
    quantisation: Quantisation,
    progress: Callable[[str], object],
) -> tuple[Report, SelfCheck | None]:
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

    self_check = None
    if check:
        progress("Running the source model")
        sequences = probe_sequences(found.vocab_size, found.max_context, max(layer.window for layer in found.layers))
        try:
            self_check = SelfCheck(found.original, file, sequences)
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
    write_folder(folder, model, manifest, self_check.probe if self_check else None)
    return Report(found.layers, found.max_context, not stated and found.max_context == ASSUMED_CONTEXT), self_check


def _likely_cause(report: Report) -> str:
    version = runtime().__version__
    is_old = tuple(map(int, version.split(".")[:2])) < (1, 24)
    if is_old and any(layer.window and layer.found.startswith("GroupQueryAttention") for layer in report.layers):
        return (
            f"ONNX Runtime {version} may be the cause: older releases let GroupQueryAttention see one key more than "
            "its local_window_size. Upgrade it."
        )
    return "It does something that kvplug does not reproduce."
