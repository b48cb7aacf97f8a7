"""The last steps of an export and of a rewrite: writing the model folder, quantising it, and recording it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import onnx_ir as ir

import kvplug
from kvplug.errors import KvplugError
from kvplug.graph.metadata import MAX_CONTEXT_KEY
from kvplug.model.folder import Manifest, read_manifest
from kvplug_export.io.onnx_files import save_in_folder
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.policy import Verdict
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.self_check import self_check, store_reference


class CheckFailed(KvplugError):
    """The new model differs from its source, or the check cannot tell."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        if verdict.failed:
            super().__init__(f"its logits differ from the source's: {', '.join(map(str, verdict.failed))}.")
        else:
            super().__init__(f"its logits cannot be checked. {verdict.doubt}")


def write_folder(folder: Path, model: ir.Model, manifest: Manifest) -> None:
    """Write the model and its manifest. The tokenizer's files must be there already."""
    model.producer_name, model.producer_version = "kvplug", kvplug.__version__
    model.metadata_props[MAX_CONTEXT_KEY] = str(manifest.max_context)
    save_in_folder(model, folder)
    manifest.write(folder)


def finish(
    folder: Path, source: Reference | None, quantisation: Quantisation, progress: Callable[[str], object]
) -> Verdict | None:
    """Check the folder against its source's logits if there are any, quantise it, and record it for `compare`."""
    verdict = None
    if source is not None:
        progress("Checking the result against its source")
        verdict, source = self_check(folder, source)
        if verdict.failed or verdict.doubt:
            raise CheckFailed(verdict)
        replace(read_manifest(folder), self_check=[asdict(measure) for measure in verdict.measures]).write(folder)
    quantisation.apply(folder, progress)
    progress("Recording its logits and checksums")
    store_reference(folder, source)
    return verdict
