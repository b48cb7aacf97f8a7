"""Engine metadata: how an engine was built. It is stored as the engine's name, so the file stays a plain engine."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import MANIFEST, MODEL, SOURCE_LOGITS
from kvplug.trt.profiles import EngineSizes

ENGINE = "model.engine"


@dataclass(frozen=True)
class EngineMetadata:
    sizes: EngineSizes
    plugins: bool
    digests: dict[str, str]
    windows: dict[str, int] = field(default_factory=dict)  # of the caches that the window pass gave their own pool

    def __str__(self) -> str:
        return json.dumps({"kvplug": asdict(self)})


def digests(folder: Path) -> dict[str, str]:
    """Hash the model's files that exist. The reference logits stand in for the weights, which are slow to read."""
    files = [folder / name for name in (MANIFEST, MODEL, SOURCE_LOGITS)]
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files if file.is_file()}


def read_metadata(name: str, folder: Path) -> EngineMetadata:
    """Parse an engine's name. Refuse an engine that was built from other files than the folder has now."""
    try:
        fields = json.loads(name)["kvplug"]
        sizes = EngineSizes(**fields["sizes"])
        windows = dict(fields.get("windows", {}))
        metadata = EngineMetadata(sizes, bool(fields["plugins"]), dict(fields["digests"]), windows)
    except (KeyError, TypeError, ValueError):
        raise KvplugError(f"{folder / ENGINE} was not made by this kvplug. Run `kvplug build`.") from None
    for file, digest in digests(folder).items():
        if metadata.digests.get(file, digest) != digest:
            raise KvplugError(f"{folder / file} has changed since {ENGINE} was built. Run `kvplug build` again.")
    return metadata
