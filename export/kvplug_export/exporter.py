"""From a transformers model to a model folder that has been checked against it."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np

from kvplug.errors import KvplugError, require
from kvplug.folder import MODEL_TYPES, Manifest
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.atomic import staged_folder
from kvplug_export.finishing import largest_error, write_folder
from kvplug_export.narrowing import narrow
from kvplug_export.onnx_files import node_attributes
from kvplug_export.peaks import measure_peaks
from kvplug_export.probe import Probe, probe_sequences


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: str = "float32",
    speculative: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> float:
    """Export a transformers model, given by its Hugging Face id or its folder, to the model folder `output`.

    `dtype` is that of the weights, activations and caches: float32, float16 or bfloat16. With `speculative` the model
    has the input `tree_mask`, so that one step can verify a tree of drafts.

    Returns the largest difference between the two models' logits. If that is too large, or anything else fails,
    `output` stays as it was. `progress` is called with the name of each stage.
    """
    if dtype not in MODEL_TYPES:
        raise KvplugError(f"dtype is {dtype!r}, but must be one of {', '.join(MODEL_TYPES)}.")
    # What the final check needs is asked for now, not after minutes of work.
    runtime()
    selected_kernels()
    with staged_folder(Path(output)) as folder:
        progress("Loading the model")
        for module in ("torch", "transformers"):
            require(module, "Exporting a model", extra="export")
        probe = _write_model(os.fspath(model), folder, dtype, bool(speculative), progress)

        progress("Checking the export against its source")
        error = largest_error(probe, folder)
        if not error <= probe.tolerance:
            raise KvplugError(
                f"{model} cannot be exported: the export's logits differ from the model's own by {error:.3g}, and "
                f"at most {probe.tolerance:.3g} is allowed. It does something that kvplug does not reproduce"
                + {"float32": ".", "float16": " in float16. Try bfloat16."}.get(dtype, f" in {dtype}. Try float32.")
            )
    return error


def _write_model(name: str, folder: Path, dtype: str, speculative: bool, progress: Callable[[str], object]) -> Probe:
    """The source model lives only as long as this call, so that it is gone before the export is loaded."""
    from kvplug_export import tracing
    from kvplug_export.source import Source, first_line

    source = Source(name)
    sequences = probe_sequences(source.config.vocab_size, source.max_context, source.window)
    try:
        with _quiet():
            survey = tracing.survey_model(source.model)
            logits = source.tail_logits(sequences)
            plain_error, unstable_rows = source.plain_error(sequences, logits, dtype)
            progress("Tracing it to ONNX")
            traced = tracing.trace(source.model, survey, speculative)
            if dtype != "float32":
                progress(f"Converting it to {dtype}")
                # bfloat16 has float32's range.
                caches, samples = tracing.cache_infos(survey), [*sequences, *source.sample_texts]
                peaks = measure_peaks(traced, caches, samples, folder) if dtype == "float16" else {}
                narrow(traced, MODEL_TYPES[dtype], peaks)
    except Exception as error:  # the model's own code runs here, and can raise anything
        raise source.refusal(first_line(error.__cause__ or error)) from error

    progress("Writing the model")
    source.write_tokenizer(folder)
    may_reroute = dtype != "float32" and len(survey.experts) > 0
    probe = Probe(sequences, np.arange(logits.shape[1]), logits, plain_error, unstable_rows, may_reroute)
    manifest = Manifest(
        model_type=source.config.model_type,
        layers=len(survey.layers),
        heads=survey.layers[0].heads,
        vocab_size=logits.shape[1],
        max_context=source.max_context,
        caches=tracing.cache_infos(survey, dtype),
        stop_tokens=source.stop_tokens,
        node_attributes=node_attributes(traced),
        special_tokens=source.special_tokens,
        dtype=dtype,
        speculative=speculative,
    )
    write_folder(folder, traced, manifest, probe)
    return probe


@contextmanager
def _quiet() -> Iterator[None]:
    """The tracer warns of much that does not concern the user, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
