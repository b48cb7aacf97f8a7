"""A server's settings, and how its replicas share a machine."""

from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from kvplug.errors import KvplugError, check_number
from kvplug.memory import physical_bytes
from kvplug.model.folder import read_manifest
from kvplug.model.spec import BLOCK_SIZE, POOL_SHARE
from kvplug.runtime.cache.sizing import SNAPSHOT_MIB
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS, LOOKUP, MAX_DRAFTS

# The key is not among the settings, which Ray copies to every replica and may log.
API_KEY_VARIABLE = "KVPLUG_API_KEY"


@dataclass(frozen=True)
class Settings:
    """The flags of `kvplug serve`. `model` is a folder; `threads`, `cache_tokens` and `max_running` are per replica."""

    model: str
    name: str
    replicas: int = 1
    backend: str = "cpu"
    threads: int | None = None
    cache_tokens: int | None = None
    draft: str | None = None
    draft_tokens: int = DEFAULT_DRAFTS
    max_running: int = 64
    max_queued: int = 64
    queue_seconds: float = 120
    stall_seconds: float = 30
    max_body_bytes: int = 2 << 20
    snapshot_mib: int = SNAPSHOT_MIB

    def __post_init__(self) -> None:
        for name in ("replicas", "max_running", "max_body_bytes"):
            check_number(name, getattr(self, name), Integral, 1)
        check_number("draft_tokens", self.draft_tokens, Integral, 1, MAX_DRAFTS)
        for name in ("max_queued", "snapshot_mib"):
            check_number(name, getattr(self, name), Integral, 0)
        check_number("queue_seconds", self.queue_seconds, Real, 1)
        check_number("stall_seconds", self.stall_seconds, Real, 0.01)
        if self.cache_tokens is not None:
            check_number("cache_tokens", self.cache_tokens, Integral, 1)
        if self.backend == "cpu":
            check_number("threads", self.threads, Integral, 1, 1024)
        elif self.threads is not None:
            raise KvplugError(f"threads applies to the cpu back end, not to {self.backend}.")

    @property
    def capacity(self) -> int:
        """The most requests that are running or waiting."""
        return self.replicas * self.max_running + self.max_queued

    @property
    def cpus(self) -> int:
        """The CPUs that a replica reserves from Ray."""
        return self.threads or 1

    @property
    def gpus(self) -> int:
        return int(self.backend != "cpu")

    def cache_size(self, neighbours: int) -> int | None:
        """Return the cache size of each of `neighbours` replicas on a machine. By default they share half of RAM."""
        folders = [self.model] if self.draft in (None, LOOKUP) else [self.model, str(self.draft)]
        manifests = [read_manifest(Path(folder)) for folder in folders]
        token_bytes = sum(manifest.spec.bytes_per_token for manifest in manifests)
        if self.gpus or not token_bytes:
            return self.cache_tokens
        memory = physical_bytes() // neighbours
        if any(manifest.pools for manifest in manifests):
            memory -= int(POOL_SHARE * memory)
        room = memory // token_bytes
        if self.cache_tokens is None:
            return max(BLOCK_SIZE, min(room // 2, self.max_running * manifests[0].max_context))
        if self.cache_tokens > room:
            raise KvplugError(
                f"cache_tokens is {self.cache_tokens}, but memory holds {room} for each of {neighbours} replicas."
            )
        return self.cache_tokens

    def default_max_tokens(self, cache_tokens: int | None) -> int:
        """Return the limit of a request that sets none. A cache shorter than the context keeps half for the prompt."""
        context = read_manifest(Path(self.model)).max_context
        return context if cache_tokens is None or cache_tokens >= context else max(1, cache_tokens // 2)
