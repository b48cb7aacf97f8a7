"""What `export` and `rewrite` say of a folder that they have quantised."""

from itertools import pairwise
from pathlib import Path

from kvplug.folder import read_manifest


def perplexity_fields(folder: Path) -> dict[str, dict[str, float]]:
    figures = read_manifest(folder).perplexity
    return {"perplexity": dict(figures)} if figures else {}


def print_perplexities(folder: Path) -> None:
    manifest = read_manifest(folder)
    causes = {
        "weights": f"{manifest.weights} weights change",
        "kv_cache": f"The {manifest.caches[0].dtype} cache changes",
    }
    for (_, before), (stage, after) in pairwise(manifest.perplexity.items()):
        print(f"{causes[stage]} its perplexity from {before:.2f} to {after:.2f} ({after / before - 1:+.2%}).")
