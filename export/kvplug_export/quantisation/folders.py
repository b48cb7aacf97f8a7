"""`kvplug_export.quantise`: making a quantised variant of a model folder, without repeating its export."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.graph.metadata import LOWERED_KEY
from kvplug.model.folder import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    MANIFEST,
    MODEL,
    REFERENCE_LOGITS,
    SOURCE_LOGITS,
    TOKENIZER,
    WEIGHTS,
    Manifest,
    changed_files,
    read_manifest,
    written_files,
)
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime
from kvplug_export.io.atomic import staged_folder
from kvplug_export.io.onnx_files import load_model, model_file, weight_files
from kvplug_export.quantisation.stages import Progress, Quantisation
from kvplug_export.threads import limited_threads
from kvplug_export.verify.checks import check_logits
from kvplug_export.verify.noise import open_folder
from kvplug_export.verify.policy import Result
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import replay
from kvplug_export.verify.self_check import store_reference
from kvplug_export.verify.sequences import check_passages, sample_corpus

TEXT_FILES = (TOKENIZER, CHAT_TEMPLATE, GENERATION_CONFIG)


def quantise(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    kv_cache: str | None = None,
    weights: str | None = None,
    bits: float | None = None,
    text: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress = lambda stage: None,
) -> None:
    """Quantise the model folder `model` into the model folder `output`, which may be the same.

    `bits` is the layers' mean bits per weight with int4, and the other options are as for `export`. The loss goes in
    the new kvplug.json. If anything fails, both folders stay as they were.
    """
    quantisation = Quantisation(kv_cache, weights, text, bits)
    if not quantisation:
        raise KvplugError("There is nothing to quantise: give weights, kv_cache or both.")
    source = Path(model)
    target = Path(output)
    manifest = read_manifest(source)
    quantisation.check_type(manifest.dtype)
    quantisation.check_text(source)
    runtime()
    selected_kernels()
    with limited_threads(threads), staged_folder(target) as folder:
        progress("Checking the model")
        _check_whole(source, manifest)
        reference = _reference_of(source, manifest)
        texts = [name for name in TEXT_FILES if (source / name).is_file()]
        for name in texts:
            shutil.copyfile(source / name, folder / name)
        replace(manifest, reference=None).write(folder)
        quantisation.apply(folder, progress, source)
        progress("Recording its logits and checksums")
        store_reference(folder, reference)
        _keep_edits_as_edits(source, manifest, folder, target, texts)


def _check_whole(folder: Path, manifest: Manifest) -> None:
    """Refuse a damaged model. The new folder's checksums and logits would vouch for it."""
    graph = load_model(model_file(folder))
    weight_files(graph)
    if LOWERED_KEY in graph.metadata_props:
        raise KvplugError(f"{folder} holds a lowered model. Quantise the one that it was made from, and lower that.")
    if manifest.checksums:
        if changed := changed_files(folder, manifest, (MODEL, WEIGHTS, REFERENCE_LOGITS, MANIFEST)):
            raise KvplugError(f"{folder / changed[0]} has changed since it was written. Copy or export it again.")
    elif (folder / SOURCE_LOGITS).is_file():
        check = check_logits(folder / MODEL, "cpu", open_folder(folder))
        if check.result == Result.FAILED:
            raise KvplugError(f"The model in {folder} no longer gives its source's logits. Copy or export it again.")


def _reference_of(folder: Path, manifest: Manifest) -> Reference | None:
    """Return the model's logits on the passages that `compare` is to replay, or None if it was never checked."""
    if manifest.reference is not None:
        return Reference.read(folder / REFERENCE_LOGITS)
    if not manifest.checked:
        return None
    window = max(attributes.get("window", 0) for attributes in manifest.node_attributes)
    corpus = sample_corpus(folder, manifest.vocab_size)
    passages = check_passages(corpus, manifest.max_context, window, manifest.long_rope_after)
    return Reference.of(passages, replay(open_folder(folder), passages))


def _keep_edits_as_edits(source: Path, old: Manifest, folder: Path, target: Path, texts: list[str]) -> None:
    """Keep the text files' old checksums, and unlist those that the user added, so that later exports spare them."""
    added = set(texts) - written_files(source)
    new = read_manifest(folder)
    checksums = {
        name: old.checksums.get(name, checksum) if name in texts else checksum
        for name, checksum in new.checksums.items()
        if name not in added
    }
    for name in added:
        (folder / name).unlink()
    replace(new, checksums=checksums).write(folder)
    for name in added:
        # The output's own settings stay. Its other text files are set aside if they were edited.
        if name != GENERATION_CONFIG or not (target / name).exists():
            shutil.copyfile(source / name, folder / name)
