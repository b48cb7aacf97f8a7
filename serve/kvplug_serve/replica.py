"""Loading a replica, and the backend of a server that has one in its own process."""

import asyncio
import hashlib
from contextlib import aclosing
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import EDITABLE, MANIFEST, TOKENIZER, checksum
from kvplug.runtime.loading import load_engine
from kvplug.runtime.results import EngineStats
from kvplug_serve.async_engine import AsyncEngine
from kvplug_serve.protocol import CompletionRequest, DeltaStream
from kvplug_serve.settings import Settings


def fingerprint(settings: Settings) -> str:
    """Identify the served model. A manifest stands for its weights, since an export writes their checksums in it."""
    files = [Path(settings.model, name) for name in (MANIFEST, TOKENIZER, *EDITABLE)]
    return hashlib.sha256(" ".join(checksum(file) if file.is_file() else "" for file in files).encode()).hexdigest()


def load_replica(settings: Settings, neighbours: int, expected: str) -> AsyncEngine:
    """Load one of `neighbours` replicas on this machine, if the folder still has the `expected` fingerprint."""
    _check_unchanged(settings, expected)
    cache_tokens = settings.cache_size(neighbours)
    engine, inputs = load_engine(
        Path(settings.model),
        settings.draft,
        threads=settings.threads,
        backend=settings.backend,
        cache_tokens=cache_tokens,
        draft_tokens=settings.draft_tokens,
        snapshot_mib=settings.snapshot_mib,
    )
    replica = AsyncEngine(engine, inputs, settings.default_max_tokens(cache_tokens))
    _check_unchanged(settings, expected)  # an export may have ended meanwhile
    return replica


def _check_unchanged(settings: Settings, expected: str) -> None:
    if fingerprint(settings) != expected:
        raise KvplugError(
            f"{settings.model} is not the model that the server was started with. "
            "Restore it, or restart the server to serve the new one."
        )


class InProcess:
    """The `Backend` whose one replica shares the routes' event loop."""

    def __init__(self, engine: AsyncEngine, max_running: int) -> None:
        self.engine = engine
        self._places = asyncio.Semaphore(max_running)

    async def generate(self, request: CompletionRequest) -> DeltaStream:
        async with self._places, aclosing(self.engine.generate(request)) as stream:
            async for deltas in stream:
                yield deltas

    async def replicas(self) -> int:
        return 1

    async def stats(self) -> dict[str, EngineStats]:
        return {"0": self.engine.stats()}
