"""The Ray Serve deployments: the replicas, and for a cluster the routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvplug.errors import KvplugError, first_line
from kvplug.runtime.loading import load_engine
from kvplug.runtime.results import Chunk
from kvplug_serve.api import Api
from kvplug_serve.async_engine import AsyncEngine
from kvplug_serve.protocol import ApiError, ChunkStream, CompletionRequest
from kvplug_serve.ray.confinement import confine_replica
from kvplug_serve.ray.router import PrefixRouter
from kvplug_serve.settings import Settings

logger = logging.getLogger(__name__)
QUIET = {"enable_access_log": False}


class Model:
    """One replica: an engine with its own weights and cache."""

    def __init__(self, settings: Settings, error_file: str | None) -> None:
        """Load the model. If that is refused, the reason is also written to `error_file`."""
        confine_replica()
        here = ray.get_runtime_context().get_node_id()
        (cpus,) = (node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
        try:
            cache_tokens = settings.cache_size(neighbours=min(settings.replicas, int(cpus) // settings.cpus))
            engine, inputs = load_engine(
                Path(settings.model),
                settings.draft,
                threads=settings.threads,
                backend=settings.backend,
                cache_tokens=cache_tokens,
                draft_tokens=settings.draft_tokens,
            )
        except KvplugError as error:
            if error_file:
                Path(error_file).write_text(str(error), errors="backslashreplace")
            raise
        self._engine = AsyncEngine(engine, inputs, settings.default_max_tokens(cache_tokens))

    async def generate(self, request: CompletionRequest) -> AsyncIterator[list[Chunk] | ApiError]:
        try:
            async with aclosing(self._engine.generate(request)) as stream:
                async for chunks in stream:
                    yield chunks
        except ApiError as error:
            # If it were raised, Ray would log a client's mistake as the replica's failure.
            yield error


class Replicas:
    """The `Backend` that sends requests to the replicas through a Serve handle."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle: Any = handle.options(method_name="generate", stream=True)

    async def generate(self, request: CompletionRequest) -> ChunkStream:
        response = self._handle.remote(request)
        try:
            async for chunks in response:
                if isinstance(chunks, ApiError):
                    raise chunks
                yield chunks
        except (RayActorError, RayServeException, TaskCancelledError) as error:
            logger.warning("A request lost its replica: %s", first_line(error))
            raise ApiError(503, "The replica that had the request stopped. Try again.", code="replica_lost") from None
        finally:
            response.cancel()

    async def replicas(self) -> int:
        status = await asyncio.to_thread(serve.status)
        deployment = status.applications[self._handle.app_name].deployments[self._handle.deployment_name]
        return sum(count for state, count in deployment.replica_states.items() if state == "RUNNING")


class Routes:
    """The HTTP routes as a deployment, for a cluster. `kvplug serve` runs them in its own process instead."""

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings) -> None:
        confine_replica()
        self._api = Api(Replicas(handle), settings)

    def __serve_build_asgi_app__(self) -> Api:
        return self._api


def replicas(settings: Settings, error_file: str | None = None) -> serve.Application:
    deployment = serve.deployment(
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": settings.cpus, "num_gpus": settings.gpus},
        max_ongoing_requests=settings.max_running,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        # A model that fails to load would fail again. A replica that once ran is restarted without limit.
        max_constructor_retry_count=1,
        health_check_period_s=2,
        logging_config=QUIET,
    )
    return deployment(Model).bind(settings, error_file)


def routes(settings: Settings) -> serve.Application:
    """Return the HTTP routes in front of the replicas, for a cluster."""
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 0},
        # More than the routes admit, so that a refusal comes from them, in OpenAI's shape, and not from Serve.
        max_ongoing_requests=settings.capacity + 1024,
        logging_config=QUIET,
    )
    return deployment(serve.ingress()(Routes)).bind(replicas(settings), settings)
