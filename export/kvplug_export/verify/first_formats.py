"""Reading and judging the source's logits as formats 1 and 2 store them: 55 rows of random tokens."""

import math
from pathlib import Path

import numpy as np

from kvplug.backends.base import Model
from kvplug.model.folder import SOURCE_LOGITS
from kvplug_export.io.onnx_files import load_model
from kvplug_export.verify.experts import unchosen_experts
from kvplug_export.verify.perturbations import routers
from kvplug_export.verify.policy import MARGIN, Measure, Verdict, doubt_about, float32_bound, typical_range
from kvplug_export.verify.reference import Reference, stored_arrays, stored_sequences
from kvplug_export.verify.replay import replay
from kvplug_export.verify.sequences import Passage

TAIL = 24
REMEDY = "Export or rewrite the model again, and it will have a reference that can."


def judge_source_logits(file: Path, model: Model) -> tuple[Verdict, int]:
    """Judge the model that was loaded from `file`. Return the verdict and the number of rows compared."""
    with stored_arrays(file.parent / SOURCE_LOGITS) as arrays:
        passages = [Passage(tokens, max(len(tokens) - TAIL, 0)) for tokens in stored_sequences(arrays)]
        logits = arrays["logits"]
        columns = np.broadcast_to(arrays["columns"], logits.shape)
        noise = float(arrays.get("plain_error", 0))
        unstable = arrays.get("unstable_rows", np.zeros(0, np.int64))
        may_reroute = bool(arrays.get("may_reroute", False))
    reference = Reference(passages, columns, logits, np.full(len(logits), -np.inf))
    # No noise was stored for the rows at which random tokens made the source unstable.
    places = [(at, position) for at, (tokens, first) in enumerate(passages) for position in range(first, len(tokens))]
    unknown = {places[row] for row in unstable}
    errors = reference.distances(row for row in replay(model, passages) if row[:2] not in unknown).error

    limit = float32_bound(reference) + MARGIN * noise
    measure = Measure("largest error", float(errors.max()), limit, "logits")
    doubt = doubt_about(limit, typical_range(reference))
    if may_reroute:
        best = np.sort(errors)[: -math.ceil(len(errors) / 10)]
        measure = Measure("90th percentile error", float(best.max(initial=0)), limit, "logits")
        doubt = f"This folder's reference has no limit for a tenth of its rows, so it cannot show all damage. {REMEDY}"
    elif routers(load_model(file)) and (unchosen := unchosen_experts(file, passages)):
        doubt = f"This folder's reference misses {unchosen} of its experts, so it cannot show all damage. {REMEDY}"
    if model.manifest.perplexity:
        doubt = f"This folder's reference is from before it was quantised, so it cannot show all damage. {REMEDY}"
    return Verdict([measure], doubt), len(errors)
