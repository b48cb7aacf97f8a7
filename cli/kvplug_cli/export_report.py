"""What `export` and `rewrite` say of a folder: its check against the source, and what quantisation cost it."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from kvplug.model.folder import read_manifest


def report_fields(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    fields: dict[str, Any] = {"self_check": list(manifest.self_check)}
    if manifest.perplexity:
        fields |= {"perplexity": dict(manifest.perplexity), "quantisation_loss": dict(manifest.quantisation_loss)}
    return fields


def print_report(folder: Path) -> None:
    from kvplug_export.verify.policy import Measure

    manifest = read_manifest(folder)
    if manifest.checked:
        print("It passed the check against its source:")
        for fields in manifest.self_check:
            print(f"  {Measure(**fields)}")
    else:
        print("It was not checked against its source.")
    causes = {
        "weights": f"{manifest.weights} weights change",
        "kv_cache": f"The {manifest.caches[0].dtype} cache changes",
    }
    for (_, before), (stage, after) in pairwise(manifest.perplexity.items()):
        loss = manifest.quantisation_loss[stage]
        print(f"{causes[stage]} its perplexity from {before:.2f} to {after:.2f} ({after / before - 1:+.2%}).")
        print(
            f"  Against the unquantised model: mean KL divergence {loss['kl_divergence']:.3g} nats, "
            f"top-1 agreement {loss['top_1_agreement']:.1%}."
        )
