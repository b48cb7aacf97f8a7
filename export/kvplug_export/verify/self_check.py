"""The check of a new model folder against its source, which `export` and `rewrite` share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from kvplug.model.folder import MODEL, REFERENCE_LOGITS, read_manifest
from kvplug_export.io.onnx_files import load_model
from kvplug_export.verify import perturbations
from kvplug_export.verify.experts import store_expert_logits
from kvplug_export.verify.noise import open_folder, own_reference, rounds, run_rerouted
from kvplug_export.verify.policy import MARGIN, Verdict, float32_bound, judge_logits
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import Row, replay

STAGE = "Checking the result against its source"


def self_check(folder: Path, source: Reference, progress: Callable[[str], object]) -> tuple[Verdict, Reference]:
    """Judge the folder's model by its source's logits. Also return those, with the noise that experts add."""
    progress(STAGE)
    model = open_folder(folder, exact=True)
    dtype = model.manifest.dtype
    found = source.distances(_counted(replay(model, source.passages), len(source.logits), progress))
    del model  # one model at a time
    if perturbations.routers(load_model(folder / MODEL)):
        source = _allowing_for_experts(folder, source, dtype)
    return judge_logits(found, source, dtype), source


def _counted(rows: Iterable[Row], total: int, progress: Callable[[str], object]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if number <= total:  # a speculative model gives some rows again
            progress(f"{STAGE}: position {number} of {total}")
        yield row


def _allowing_for_experts(folder: Path, source: Reference, dtype: str) -> Reference:
    """Measure what another choice of expert does, as the distance between two runs of the new model.

    A fault in that model is in both runs, so it does not widen its own limits.
    """
    own = Reference.of(source.passages, replay(open_folder(folder), source.passages))
    if source.noise:
        return replace(source, rerouted=run_rerouted(folder, own, perturbations.ANY_LEAD))
    # In float32 too, rounding decides between experts that nearly tie, and a large model has a few in any text.
    flipped = run_rerouted(folder, own, perturbations.NEAR_TIE)
    return replace(source, noise={dtype: flipped}) if MARGIN * flipped.error.max() > float32_bound(source) else source


def store_reference(folder: Path, source: Reference | None) -> None:
    """Write the logits by which `compare` will find damage, and the manifest with every file's checksum.

    They are the source's for an exact model. One that rounds is much closer to its own, so those show smaller faults.
    `source` is None for a model that was not checked.
    """
    manifest = read_manifest(folder)
    if source is not None:
        model = load_model(folder / MODEL)
        is_own = bool(manifest.perplexity) or rounds(model)
        reference = own_reference(folder, source.passages) if is_own else source
        reference.write(folder / REFERENCE_LOGITS)
        if perturbations.routers(model):
            store_expert_logits(folder, source.passages)
        manifest = replace(manifest, reference="own" if is_own else "source")
    manifest.with_checksums(folder).write(folder)
