"""Choosing and running the checks of `kvplug compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.graph.metadata import MAX_CONTEXT_KEY
from kvplug.model.folder import EXPERT_LOGITS, Manifest, is_model_folder, read_manifest
from kvplug_cli.compare.backends import Compared, open_backends
from kvplug_cli.compare.steps import compare_with_lowered
from kvplug_cli.output import Progress
from kvplug_export.io.onnx_files import load_model, model_file
from kvplug_export.verify import checks
from kvplug_export.verify.checks import Check
from kvplug_export.verify.policy import Result, overall


@dataclass
class Report:
    checks: list[Check] = field(default_factory=list)
    backends: dict[str, str] = field(default_factory=dict)  # those that ran, each with its description
    not_run: dict[str, str] = field(default_factory=dict)  # the others, each with the reason
    edited: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what no check covers

    def result(self, backend: str | None = None) -> Result:
        """Return the result on one back end, or on all."""
        return overall([check.result for check in self.checks if backend is None or check.backend in (backend, None)])


def run_checks(
    file: Path,
    reference: Path | None,
    asked: Sequence[str],
    *,
    atol: float,
    rtol: float,
    seed: int,
    text: Path | None,
    progress: Progress,
) -> Report:
    report = Report()
    files = None
    manifest = read_manifest(file.parent) if is_model_folder(file.parent) else None
    if text and not (manifest and _has_only_perplexity(manifest)):
        raise KvplugError("--text applies only to a quantised folder in format 1 or 2.")
    if manifest and manifest.checksums:
        progress("Verifying the checksums")
        files, report.edited = checks.check_files(file.parent, manifest)
    elif manifest:
        report.notes.append("The folder has no checksums, so its files were not verified. A new export has them.")
    try:
        progress("Opening the back ends")
        backends, report.not_run = open_backends(file, asked)
        report.backends = {name: backend.description for name, backend in backends.items()}
        progress("Comparing with the lowered model")
        report.checks += compare_with_lowered(file, model_file(reference or file), backends, atol, rtol, seed)
        if manifest:
            progress("Comparing with the stored reference")
            report.checks += _folder_checks(file, manifest, backends, text, has_reference=bool(reference))
        elif not reference:
            _note_unchecked_weights(file, report)
    except KvplugError as error:
        if files and files.different:
            raise KvplugError(f"{files.note} {error}") from error
        raise
    if files:
        report.checks.append(files)
    return report


def _folder_checks(
    file: Path, manifest: Manifest, backends: Mapping[str, Compared], text: Path | None, has_reference: bool
) -> list[Check]:
    """Check the model against its folder's records. The lowered model repeats a wrong weight or attribute."""
    found = []
    if manifest.checked:
        found += [checks.check_logits(file, name, backend.model()) for name, backend in backends.items()]
    elif not has_reference:
        reason = "The model was rewritten with --no-check, so it has no reference logits. Rewrite it without that."
        found.append(checks.logits_not_checked(reason))
    if (file.parent / EXPERT_LOGITS).is_file():
        found.append(checks.check_experts(file))
    found.append(checks.check_attributes(file, manifest))
    if _has_only_perplexity(manifest):
        found.append(checks.check_perplexity(file, text))
    return found


def _has_only_perplexity(manifest: Manifest) -> bool:
    """Return whether the perplexity is all that the folder records of the quantised model's own outputs."""
    return bool(manifest.perplexity) and manifest.reference is None


def _note_unchecked_weights(file: Path, report: Report) -> None:
    """Report that the weights were not checked. That fails an exported model, and not a graph of the user's own."""
    reason = "The attributes and weights were not checked: that needs an export's folder, or a --reference."
    if MAX_CONTEXT_KEY in load_model(file).metadata_props:
        report.checks.append(checks.logits_not_checked(reason))
    else:
        report.notes.append(reason)
