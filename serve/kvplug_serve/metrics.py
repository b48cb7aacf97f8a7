"""The server's Prometheus metrics."""

from collections.abc import Iterator, Mapping
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvplug.runtime.results import EngineStats
from kvplug_serve.protocol import Delta

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
RATES = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)
# By the field of `EngineStats`.
ENGINE_GAUGES = {
    "waiting": ("sequences_waiting", "Sequences that wait in the scheduler"),
    "running": ("sequences_running", "Sequences in the batch"),
    "used_tokens": ("cache_used_tokens", "Tokens of KV cache that running sequences hold"),
    "cache_tokens": ("cache_capacity_tokens", "The size of the KV cache in tokens"),
}
ENGINE_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens"),
    "cached_tokens": ("cache_hit_tokens", "Prompt tokens that the prefix cache had"),
    "new_tokens": ("generated_tokens", "Generated tokens"),
    "steps": ("steps", "Runs of the model"),
    "preemptions": ("preemptions", "Times that a sequence gave up its place"),
}


class _Engines(Collector):
    """The replicas' own figures, as they were last fetched."""

    def __init__(self) -> None:
        self.stats: Mapping[str, EngineStats] = {}

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, ENGINE_GAUGES), (CounterMetricFamily, ENGINE_COUNTERS)):
            for field, (name, meaning) in table.items():
                family = kind(f"kvplug_{name}", meaning, labels=["replica"])
                for replica, stats in self.stats.items():
                    family.add_metric([replica], getattr(stats, field))
                yield family


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._engines = _Engines()
        registry.register(self._engines)
        self._open = Gauge("kvplug_requests_open", "Requests that are queued or running", registry=registry)
        self.queued = Gauge("kvplug_requests_queued", "Requests that have not started to run", registry=registry)
        self.responses = Counter("kvplug_requests", "Requests that have ended", ["status"], registry=registry)
        self.first_token = Histogram(
            "kvplug_time_to_first_token_seconds",
            "From a request to its first token",
            buckets=SECONDS,
            registry=registry,
        )
        self.speed = Histogram(
            "kvplug_tokens_per_second", "A choice's speed after its first token", buckets=RATES, registry=registry
        )

    def timer(self) -> "RequestTimer":
        return RequestTimer(self)

    def exposition(self, open_requests: int, engines: Mapping[str, EngineStats]) -> bytes:
        self._open.set(open_requests)
        self._engines.stats = engines
        return generate_latest(self._registry)


class RequestTimer:
    """Records the times of one request, from when it is made."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._start: float | None = perf_counter()

    def observe(self, deltas: list[Delta]) -> None:
        if self._start is not None:
            self._metrics.first_token.observe(perf_counter() - self._start)
            self._start = None
        for delta in deltas:
            if delta.stats and delta.stats.tokens_per_second:
                self._metrics.speed.observe(delta.stats.tokens_per_second)
