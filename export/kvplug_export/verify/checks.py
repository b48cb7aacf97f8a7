"""What `compare` checks of a model folder, beside its kernels: logits, attributes, checksums and perplexity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from kvplug.backends.base import Model
from kvplug.errors import KvplugError
from kvplug.model.folder import (
    CHAT_TEMPLATE,
    EDITABLE,
    MANIFEST,
    REFERENCE_LOGITS,
    TOKENIZER,
    Manifest,
    changed_files,
)
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.conversation import render_conversation
from kvplug_export.io.onnx_files import load_model, node_attributes
from kvplug_export.verify.experts import judge_experts
from kvplug_export.verify.first_formats import judge_source_logits
from kvplug_export.verify.noise import open_folder
from kvplug_export.verify.perplexity import HeldOutRun, cut_into_passages, read_text
from kvplug_export.verify.policy import Measure, Result, Verdict, judge_logits, judge_perplexity
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import replay
from kvplug_export.verify.sequences import SAMPLE


@dataclass(frozen=True)
class Check:
    name: str
    against: str
    backend: str | None  # None if it holds for all
    compared: int
    largest_error: float | None
    different: list[str]  # in the order in which the model computes them
    result: Result
    measures: Sequence[Measure] = ()
    note: str = ""

    @staticmethod
    def of(name: str, against: str, backend: str | None, compared: int, verdict: Verdict) -> "Check":
        errors = [measure.value for measure in verdict.measures if measure.name == "largest error"]
        largest = float(np.max(errors)) if errors else None
        different = list(dict.fromkeys(measure.output for measure in verdict.failed))
        return Check(
            name, against, backend, compared, largest, different, verdict.result, verdict.measures, verdict.doubt
        )


def check_logits(file: Path, backend: str, model: Model) -> Check:
    """Compare the logits of the model that was loaded from `file` with those that its folder keeps."""
    manifest = model.manifest
    if manifest.reference is None:
        verdict, rows = judge_source_logits(file, model)
        return Check.of("sequences", "source", backend, rows, verdict)
    reference = Reference.read(file.parent / REFERENCE_LOGITS)
    found = reference.distances(replay(model, reference.passages))
    # The CPU provider has no bfloat16 arithmetic, so there only the caches round.
    is_upcast = (backend, manifest.dtype, manifest.reference) == ("cpu", "bfloat16", "own")
    verdict = judge_logits(found, reference, "float32" if is_upcast else manifest.dtype)
    against = "stored" if manifest.reference == "own" else "source"
    return Check.of("sequences", against, backend, len(found.error), verdict)


def check_experts(file: Path) -> Check:
    verdict, rows = judge_experts(file)
    return Check.of("experts", "stored", None, rows, verdict)


def logits_not_checked(reason: str) -> Check:
    return Check.of("sequences", "source", None, 0, Verdict([], reason))


def check_attributes(file: Path, manifest: Manifest) -> Check:
    """Compare the attributes of our nodes with the manifest's. No short sequence shows a wrong window of 4,096."""
    found = node_attributes(load_model(file))
    changed = [
        f"attribute {name} of kvplug node {index}"
        for index, (now, then) in enumerate(zip_longest(found, manifest.node_attributes, fillvalue=dict[str, object]()))
        for name in sorted(now.keys() | then.keys())
        if now.get(name) != then.get(name)
    ]
    return _listing("attributes", "source", len(found), changed)


def check_files(folder: Path, manifest: Manifest) -> tuple[Check, list[str]]:
    """Verify the manifest's checksums. Also return the files that users may edit, and have."""
    missing = [name for name in manifest.checksums if not (folder / name).is_file()]
    changed = changed_files(folder, manifest, dict.fromkeys([*manifest.checksums, MANIFEST, TOKENIZER, CHAT_TEMPLATE]))
    added = [name for name in changed if name not in (*manifest.checksums, MANIFEST)]
    edited = [name for name in changed if name in (*EDITABLE, *added)]
    damaged = [name for name in changed if name not in edited]
    notes = [
        *(f"{name} is missing." for name in missing),
        *(f"{name} has changed since it was written." for name in damaged),
        *(f"{name} was {'added' if name in added else 'edited'}." for name in edited),
    ]
    if CHAT_TEMPLATE in edited and (fault := _template_fault(folder, manifest)):
        damaged.append(CHAT_TEMPLATE)
        notes.append(fault)
    return _listing("files", "checksums", len(manifest.checksums), missing + damaged, " ".join(notes)), edited


def _template_fault(folder: Path, manifest: Manifest) -> str:
    """Return why the folder's chat template cannot render a user's message, or "" if it can."""
    try:
        template = ChatTemplate((folder / CHAT_TEMPLATE).read_text(encoding="utf-8-sig"), manifest.special_tokens)
        render_conversation(template, [{"role": "user", "content": "Hello"}])
    except (KvplugError, UnicodeDecodeError) as error:
        return f"It cannot be used: {str(error).rstrip('.')}."
    return ""


def check_perplexity(file: Path, text: Path | None) -> Check:
    """Measure again, on the CPU as at first, the perplexity that the manifest has for the quantised model."""
    model = open_folder(file.parent, file.name)
    passages = cut_into_passages(read_text(text or SAMPLE), file.parent, model.manifest)
    run = HeldOutRun(model, passages)
    rows = sum(1 for _ in run)
    *_, stored = model.manifest.perplexity.values()
    check = Check.of("perplexity", "stored", None, rows, Verdict([judge_perplexity(run.perplexity, stored)]))
    hint = " If it was quantised with --text, give the same file." if check.different and not text else ""
    return replace(check, note=f"Its perplexity is {run.perplexity:.2f}, and was {stored:.2f}.{hint}")


def _listing(name: str, against: str, compared: int, changed: list[str], note: str = "") -> Check:
    measure = Measure("changed", len(changed), 0, "", name)
    return Check(name, against, None, compared, None, changed, Verdict([measure]).result, [measure], note)
