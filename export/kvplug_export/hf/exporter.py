"""From a transformers model to a model folder that has been checked against it."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvplug.errors import KvplugError, first_line, require
from kvplug.files import DISK_FULL
from kvplug.model.folder import MODEL_TYPES, Manifest
from kvplug.model.spec import ModelSpec
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.hf.quiet import quiet
from kvplug_export.io.atomic import staged_folder
from kvplug_export.io.onnx_files import node_attributes
from kvplug_export.pipeline import CheckFailed, finish, write_folder
from kvplug_export.precision.activation_ranges import calibration_sequences, measure_ranges
from kvplug_export.precision.downcast import downcast
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.sequences import check_passages, sample_corpus

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from kvplug_export.hf.source import Source

LARGE = 10**7  # weights: enough to be worth a full collection, which the traced graph's cycles need


def export(
    model: "str | os.PathLike[str] | PreTrainedModel",
    output: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    speculative: bool = False,
    kv_cache: str | None = None,
    weights: str | None = None,
    text: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> float:
    """Export a transformers model, given by its Hugging Face id, its folder or itself, to the model folder `output`.

    `dtype` is that of the weights, activations and caches: float32, float16 or bfloat16. With `speculative` the model
    has the input `tree_mask`, so that one step can verify a tree of drafts. `tokenizer` takes the place of the model's.
    Python code that comes with the model is run only with `trust_remote_code=True`.

    `kv_cache` (float16, bfloat16, int8, fp8) and `weights` (int8, int4) quantise the model once it has been checked.
    They are calibrated and judged on the file `text`, and the loss goes in the folder's kvplug.json.

    Returns the largest difference between the two models' logits. If the check fails, or anything else fails,
    `output` stays as it was. `progress` is called with the name of each stage.
    """
    if dtype not in MODEL_TYPES:
        raise KvplugError(f"dtype is {dtype!r}, but must be one of {', '.join(MODEL_TYPES)}.")
    # What the final check needs is asked for now, not after minutes of work.
    runtime()
    selected_kernels()
    quantisation = Quantisation(kv_cache, weights, text)
    quantisation.check_type(dtype)
    with staged_folder(Path(output)) as folder:
        progress("Loading the model")
        for module in ("torch", "transformers"):
            require(module, "Exporting a model", extra="export")
        from kvplug_export.hf.source import Source

        source = Source(model, tokenizer, trusted=trust_remote_code is True)
        source.text.write(folder)
        quantisation.check_text(folder)
        source.load_weights()
        name, reference = source.name, _write_model(source, folder, dtype, bool(speculative), progress)
        is_large = source.model.num_parameters() > LARGE
        del source  # before the export is loaded
        if is_large:
            gc.collect()

        try:
            verdict = finish(folder, reference, quantisation, progress)
        except CheckFailed as error:
            raise KvplugError(f"{name} cannot be exported: {error} {_remedy(error, dtype)}".rstrip()) from None
    assert verdict is not None
    return verdict.largest_error.value


def _remedy(error: CheckFailed, dtype: str) -> str:
    wider = {"float16": "Try bfloat16.", "bfloat16": "Try float32."}.get(dtype, "")
    if not error.verdict.failed:
        return wider
    return f"It does something that kvplug does not reproduce in {dtype}. {wider}"


def _write_model(
    source: "Source", folder: Path, dtype: str, speculative: bool, progress: Callable[[str], object]
) -> Reference:
    from kvplug_export.hf import tracing
    from kvplug_export.hf.reference import source_reference
    from kvplug_export.hf.rope import long_rope_after

    vocab_size, switch = source.config.vocab_size, long_rope_after(source.config)
    passages = check_passages(sample_corpus(folder, vocab_size), source.max_context, source.window, switch)
    try:
        with quiet():
            survey = tracing.survey_model(source.model)
            progress("Running the source model")
            reference = source_reference(source, passages, dtype)
            progress("Tracing it to ONNX")
            traced = tracing.trace(source.model, survey, speculative)
            if dtype != "float32":
                progress(f"Converting it to {dtype}")
                # bfloat16 has float32's range.
                samples = calibration_sequences(folder, vocab_size, source.max_context)
                spec = ModelSpec(tracing.states_of(survey), speculative)
                ranges = measure_ranges(traced, spec, samples, folder) if dtype == "float16" else {}
                downcast(traced, MODEL_TYPES[dtype], ranges)
    except Exception as error:  # the model's own code runs here, and can raise anything
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        raise source.refusal(first_line(error.__cause__ or error)) from error

    progress("Writing the model")
    manifest = Manifest(
        model_type=source.config.model_type,
        layers=len(survey.layers),
        heads=survey.layers[0].heads,
        vocab_size=reference.vocab_size,
        max_context=source.max_context,
        caches=tracing.states_of(survey, dtype),
        stop_tokens=source.text.stop_tokens,
        node_attributes=node_attributes(traced),
        special_tokens=source.text.special_tokens,
        dtype=dtype,
        speculative=speculative,
        long_rope_after=switch,
    )
    write_folder(folder, traced, manifest)
    return reference
