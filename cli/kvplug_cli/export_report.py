"""What `export`, `rewrite` and `quantise` say of a folder: its check against the source, and quantisation's loss."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from kvplug.model.folder import Manifest, read_manifest
from kvplug_cli.text import Lines, print_result


def print_export(folder: Path, fields: dict[str, Any], text: Lines, as_json: bool) -> None:
    """Print a command's own fields or text, followed by what the folder's manifest records."""
    from kvplug_export.verify.policy import Measure

    manifest = read_manifest(folder)
    fields = {"output": str(folder), **fields, "self_check": list(manifest.self_check), **loss_fields(manifest)}
    text = [
        *text,
        "It passed the check against its source:" if manifest.checked else "It was not checked against its source.",
        *(f"  {Measure(**measure)}" for measure in manifest.self_check),
        *loss_lines(manifest),
    ]
    print_result(fields, text, as_json)


def loss_fields(manifest: Manifest) -> dict[str, Any]:
    if not manifest.perplexity:
        return {}
    return {"perplexity": dict(manifest.perplexity), "quantisation_loss": dict(manifest.quantisation_loss)}


def loss_lines(manifest: Manifest) -> list[str]:
    causes = {"weights": f"{manifest.weights} weights change"}
    if manifest.caches:
        causes["kv_cache"] = f"The {manifest.caches[0].dtype} cache changes"
    baseline = "unquantised" if "unquantised" in manifest.perplexity else "source"
    lines = []
    for (_, before), (stage, after) in pairwise(manifest.perplexity.items()):
        loss = manifest.quantisation_loss[stage]
        lines += [
            f"{causes[stage]} its perplexity from {before:.2f} to {after:.2f} ({after / before - 1:+.2%}).",
            f"  Against the {baseline} model: mean KL divergence {loss['kl_divergence']:.3g} nats, "
            f"top-1 agreement {loss['top_1_agreement']:.1%}.",
        ]
        if "bits_per_weight" in loss:
            lines.append(f"  It has {loss['bits_per_weight']:.2f} bits per weight, with the scales and the embedding.")
    return lines
