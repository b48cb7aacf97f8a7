"""`kvplug_export.rewrite`, and the pipeline's front end for ONNX files."""

import os
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path

import onnx_ir as ir

from kvplug.errors import KvplugError, check_number
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.io.sidecars import Sidecars, TextFiles
from kvplug_export.pipeline import Converted, Progress, make_folder
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.rewriting.analysis.steps import SHORTEST_CONTEXT
from kvplug_export.rewriting.attention.layer import LayerReport
from kvplug_export.rewriting.conversion import Conversion, convert
from kvplug_export.rewriting.recurrent.layer import RecurrenceReport
from kvplug_export.rewriting.source_file import check_output, load_source, source_file
from kvplug_export.threads import limited_threads
from kvplug_export.verify.policy import Verdict, unstable_rows
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.sequences import check_passages, sample_corpus

ASSUMED_CONTEXT = 32768
LONGEST_CONTEXT = 2**24  # past this, float32 cannot tell positions apart


@dataclass(frozen=True)
class Report:
    """What a rewrite found, and how it fared in its check."""

    layers: list[LayerReport]
    max_context: int
    context_assumed: bool  # neither the graph nor a file beside it gave one
    # These are None without the check.
    largest_logit_error: float | None = None
    tolerance: float | None = None
    unstable_positions: int | None = None  # where rounding moves the source's own logits far more than usual
    recurrent_layers: list[RecurrenceReport] = field(default_factory=list)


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
    threads: int | None = None,
    progress: Progress = lambda stage: None,
) -> Report:
    """Rewrite an ONNX decoder with a KV cache, given by its file or its folder, into the model folder `output`.

    `max_context` takes the place of the context length in the files beside it. With `check`, its logits are compared
    with the source's on stock ONNX Runtime. If they differ, or anything else fails, `output` stays as it was.
    `speculative`, `kv_cache`, `weights`, `text`, `threads` and `progress` are as for `export`.
    """
    if max_context is not None:
        check_number("max_context", max_context, Integral, SHORTEST_CONTEXT, LONGEST_CONTEXT)
    quantisation = Quantisation(kv_cache, weights, text)
    if check or quantisation:
        runtime()
        selected_kernels()
    file = source_file(Path(model))
    check_output(file, Path(output))
    optional_inputs = ["tree_mask"] if speculative else []
    front_end = OnnxFrontEnd(file, max_context, bool(check), optional_inputs, progress)
    with limited_threads(threads):
        verdict = make_folder(front_end, Path(output), quantisation, progress)
    if verdict is None:
        return front_end.report
    error = verdict.largest_error
    return replace(front_end.report, largest_logit_error=error.value, tolerance=error.limit)


@dataclass
class OnnxFrontEnd:
    """A `FrontEnd` that finds each layer's attention or recurrence in a graph, and replaces it with our ops."""

    file: Path
    max_context: int | None
    check: bool
    optional_inputs: list[str]
    progress: Progress

    def read_text_files(self) -> TextFiles:
        self.progress("Reading the model")
        self._model: ir.Model | None = load_source(self.file)
        self._sidecars = Sidecars(self.file.parent)
        return self._sidecars.text

    def convert(self, folder: Path) -> Converted:
        self.progress("Rewriting its attention")
        stated = self.max_context or self._sidecars.max_context
        try:
            found = convert(
                self._take_model, min(int(stated or ASSUMED_CONTEXT), LONGEST_CONTEXT), self.optional_inputs
            )
        except KvplugError as error:
            raise self.refusal(str(error)) from error
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # a damaged node can hold anything
            raise KvplugError(f"{self.file} is damaged, or has a form that kvplug cannot read: {error!r}") from error

        reference = self._run_source(found, folder) if self.check else None
        self.report = Report(
            found.layers,
            found.spec.max_context,
            context_assumed=not stated and found.spec.max_context == ASSUMED_CONTEXT,
            unstable_positions=None if reference is None else unstable_rows(reference),
            recurrent_layers=found.recurrent_layers,
        )
        return Converted(
            found.model,
            found.spec,
            _dtype(found),
            self._sidecars.model_type,
            heads=_heads(found),
            reference=reference,
        )

    def refusal(self, reason: str) -> KvplugError:
        return KvplugError(f"{self.file} cannot be rewritten: {reason}")

    def remedy(self, verdict: Verdict) -> str:
        if not verdict.failed:
            return "--no-check skips the check."
        version = runtime().__version__
        is_old = tuple(map(int, version.split(".")[:2])) < (1, 24)
        layers = self.report.layers
        if is_old and any(layer.window and layer.found.startswith("GroupQueryAttention") for layer in layers):
            return (
                f"ONNX Runtime {version} may be the cause: older releases let GroupQueryAttention see one key more "
                "than its local_window_size. Upgrade it."
            )
        return "It does something that kvplug does not reproduce."

    def _take_model(self) -> ir.Model:
        """Return the source as it was loaded, and keep no hold on it."""
        model = self._model or load_source(self.file)
        self._model = None
        return model

    def _run_source(self, found: Conversion, folder: Path) -> Reference:
        self.progress("Running the source model")
        window = max((layer.window for layer in found.layers), default=0)
        passages = check_passages(sample_corpus(folder, found.spec.vocab_size), found.spec.max_context, window)
        try:
            return found.original.reference(self.file, passages, _dtype(found))
        except KvplugError as error:
            raise KvplugError(f"The rewrite cannot be checked (--no-check skips that). {error}") from error


def _dtype(found: Conversion) -> str:
    """Return the folder's type, which is that of its caches. Pools of states are always float32."""
    return found.spec.states[0].dtype if found.spec.states else "float32"


def _heads(found: Conversion) -> int:
    """Return the heads of the first attention, or without any, those of the first recurrent state."""
    recurrent = [pool.slot_shape[0] for pool in found.spec.pools if pool.kind == "recurrent"]
    return [*(layer.heads for layer in found.layers), *recurrent, 1][0]
