"""`kvplug_export.export`. It imports torch and transformers only once it is called."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvplug.errors import KvplugError, require
from kvplug.model.folder import MODEL_TYPES
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.pipeline import Progress, make_folder
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.threads import limited_threads

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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
    threads: int | None = None,
    progress: Progress = lambda stage: None,
) -> float:
    """Export a transformers model, given by its Hugging Face id, its folder or itself, to the model folder `output`.

    `dtype` is that of the arithmetic and caches: float32, float16 or bfloat16. In float32, weights are stored as the
    checkpoint has them. With `speculative` the model has the input `tree_mask`, so that one step can verify a tree of
    drafts. `tokenizer` takes the place of the model's. Python code that comes with the model is run only with
    `trust_remote_code=True`.

    `kv_cache` (float16, bfloat16, int8, fp8) and `weights` (int8, int4, fp8) quantise the model once it has been
    checked. They are calibrated and judged on the file `text`, and the loss goes in the folder's kvplug.json.

    Returns the largest difference between the two models' logits. If the check fails, or anything else fails,
    `output` stays as it was. `progress` is called with the name of each stage, and again as a long one advances.
    `threads` limits the threads of every stage.
    """
    if dtype not in MODEL_TYPES:
        raise KvplugError(f"dtype is {dtype!r}, but must be one of {', '.join(MODEL_TYPES)}.")
    # What the final check needs is asked for now, not after minutes of work.
    runtime()
    selected_kernels()
    quantisation = Quantisation(kv_cache, weights, text)
    quantisation.check_type(dtype)
    progress("Loading the model")
    for module in ("torch", "transformers"):
        require(module, "Exporting a model", extra="export")
    from kvplug_export.hf.front_end import TransformersFrontEnd

    optional_inputs = ["tree_mask"] if speculative else []
    trusted = trust_remote_code is True
    front_end = TransformersFrontEnd(model, tokenizer, trusted, dtype, optional_inputs, quantisation, progress)
    with limited_threads(threads):
        verdict = make_folder(front_end, Path(output), quantisation, progress)
    assert verdict is not None
    return verdict.largest_error.value
