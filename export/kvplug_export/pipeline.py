"""The one pipeline behind `export` and `rewrite`: front end, precision, self-check, quantisation and commit."""

import gc
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

import kvplug
from kvplug.errors import KvplugError
from kvplug.graph.metadata import MAX_CONTEXT_KEY
from kvplug.model.folder import MODEL_TYPES, Manifest, read_manifest
from kvplug.model.spec import ModelSpec
from kvplug_export.io.atomic import staged_folder
from kvplug_export.io.onnx_files import node_attributes, save_in_folder
from kvplug_export.io.sidecars import TextFiles
from kvplug_export.precision.activation_ranges import calibration_sequences, measure_ranges
from kvplug_export.precision.downcast import downcast
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.policy import Verdict
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.self_check import self_check, store_reference

Progress = Callable[[str], object]

LARGE = 2**25  # bytes of weights: enough to be worth a full garbage collection, which a graph's cycles need


@dataclass(frozen=True)
class Converted:
    """What a front end makes of its source."""

    model: ir.Model  # with our ops, and the interface of `spec`
    spec: ModelSpec
    dtype: str  # the type that the folder is to have; a float32 model is downcast to it
    model_type: str
    heads: int
    reference: Reference | None  # the source's logits, unless the check is skipped
    long_rope_after: int = 0

    @property
    def graph_dtype(self) -> str:
        """The type that `model` has now, which is that of its caches. One without any was traced in float32."""
        return self.spec.states[0].dtype if self.spec.states else "float32"


class FrontEnd(Protocol):
    """Reads one kind of source: a transformers model, or an ONNX file."""

    def read_text_files(self) -> TextFiles:
        """Open the source without reading its weights, and return its tokenizer, template and stop tokens."""

    def convert(self, folder: Path) -> Converted:
        """Make the graph with our ops, and keep no hold on its weights. The text files are in `folder`."""

    def refusal(self, reason: str) -> KvplugError:
        """Return the error that names the source and gives this reason."""

    def remedy(self, verdict: Verdict) -> str:
        """Return what to tell the user after a self-check that did not pass."""


def make_folder(front_end: FrontEnd, output: Path, quantisation: Quantisation, progress: Progress) -> Verdict | None:
    """Make the model folder `output`, which appears only if every stage succeeds. Return the self-check's verdict."""
    with staged_folder(output) as folder:
        reference = _write_model(front_end, folder, quantisation, progress)
        if sum(file.stat().st_size for file in folder.iterdir()) > LARGE:
            gc.collect()  # so that the source is gone before the new model is loaded

        verdict = None
        if reference is not None:
            verdict, reference = self_check(folder, reference, progress)
            _require_pass(verdict, front_end)
            replace(read_manifest(folder), self_check=[asdict(measure) for measure in verdict.measures]).write(folder)

        quantisation.apply(folder, progress)
        progress("Recording its logits and checksums")
        store_reference(folder, reference)
    return verdict


def _write_model(front_end: FrontEnd, folder: Path, quantisation: Quantisation, progress: Progress) -> Reference | None:
    """Write the text files, the model and its manifest. Return the source's logits."""
    text = front_end.read_text_files()
    text.write(folder)
    quantisation.check_text(folder)
    converted = front_end.convert(folder)
    quantisation.check_type(converted.dtype)

    if converted.dtype != converted.graph_dtype:
        progress(f"Converting it to {converted.dtype}")
        try:
            _downcast(converted, folder)
        except KvplugError as error:
            raise front_end.refusal(str(error)) from error

    progress("Writing the model")
    model = converted.model
    model.producer_name = "kvplug"
    model.producer_version = kvplug.__version__
    model.metadata_props[MAX_CONTEXT_KEY] = str(converted.spec.max_context)
    save_in_folder(model, folder, lambda count: progress(f"Writing the model: {count}"))
    _manifest(converted, text).write(folder)
    return converted.reference


def _downcast(converted: Converted, folder: Path) -> None:
    spec = converted.spec
    ranges = {}
    if converted.dtype == "float16":  # bfloat16 has float32's range
        ranges = measure_ranges(
            converted.model, spec, calibration_sequences(folder, spec.vocab_size, spec.max_context), folder
        )
    downcast(converted.model, MODEL_TYPES[converted.dtype], ranges)


def _manifest(converted: Converted, text: TextFiles) -> Manifest:
    spec = converted.spec
    return Manifest(
        model_type=converted.model_type,
        layers=len({state.layer for state in spec.all_states}),
        heads=converted.heads,
        vocab_size=spec.vocab_size,
        max_context=spec.max_context,
        caches=[replace(state, dtype=converted.dtype) for state in spec.states],
        pools=spec.pools,
        stop_tokens=text.stop_tokens,
        node_attributes=node_attributes(converted.model),
        special_tokens=text.special_tokens,
        dtype=converted.dtype,
        optional_inputs=list(spec.optional_inputs),
        checked=converted.reference is not None,
        long_rope_after=converted.long_rope_after,
    )


def _require_pass(verdict: Verdict, front_end: FrontEnd) -> None:
    if verdict.failed:
        reason = f"its logits differ from the source's: {', '.join(map(str, verdict.failed))}."
    elif verdict.doubt:
        reason = f"its logits cannot be checked. {verdict.doubt}"
    else:
        return
    raise front_end.refusal(f"{reason} {front_end.remedy(verdict)}".rstrip())
