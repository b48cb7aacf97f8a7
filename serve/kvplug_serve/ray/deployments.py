"""The Ray Serve deployments: the replicas, and for a cluster the routes."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvplug.errors import KvplugError, first_line
from kvplug.runtime.results import EngineStats
from kvplug_serve.api import Api
from kvplug_serve.protocol import ApiError, CompletionRequest, Delta, DeltaStream
from kvplug_serve.ray.confinement import confine_replica
from kvplug_serve.ray.router import PrefixRouter
from kvplug_serve.replica import fingerprint, load_replica
from kvplug_serve.settings import API_KEY_VARIABLE, Settings

logger = logging.getLogger(__name__)
QUIET = {"enable_access_log": False}
STATS_SECONDS = 5


class Model:
    """One replica: an engine with its own weights and cache."""

    def __init__(self, settings: Settings, expected: str, error_file: str | None) -> None:
        """Load the model that has the `expected` fingerprint. A refusal is also written to `error_file`."""
        confine_replica()
        here = ray.get_runtime_context().get_node_id()
        (cpus,) = (node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
        neighbours = min(settings.replicas, int(cpus) // settings.cpus)
        try:
            self._engine = load_replica(settings, neighbours, expected)
        except KvplugError as error:
            if error_file:
                Path(error_file).write_text(str(error), errors="backslashreplace")
            raise

    async def stats(self) -> tuple[str, EngineStats]:
        return serve.get_replica_context().replica_id.unique_id, self._engine.stats()

    async def generate(self, request: CompletionRequest) -> AsyncIterator[list[Delta] | ApiError]:
        try:
            async with aclosing(self._engine.generate(request)) as stream:
                async for deltas in stream:
                    yield deltas
        except ApiError as error:
            # If it were raised, Ray would log a client's mistake as the replica's failure.
            yield error


class Replicas:
    """The `Backend` that sends requests to the replicas through a Serve handle."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle: Any = handle.options(method_name="generate", stream=True)

    async def generate(self, request: CompletionRequest) -> DeltaStream:
        response = self._handle.remote(request)
        try:
            async for deltas in response:
                if isinstance(deltas, ApiError):
                    raise deltas
                yield deltas
        except (RayActorError, RayServeException, TaskCancelledError) as error:
            logger.warning("A request lost its replica: %s", first_line(error))
            raise ApiError(503, "The replica that had the request stopped. Try again.", code="replica_lost") from None
        finally:
            response.cancel()

    async def replicas(self) -> int:
        status = await asyncio.to_thread(serve.status)
        deployment = status.applications[self._handle.app_name].deployments[self._handle.deployment_name]
        return sum(count for state, count in deployment.replica_states.items() if state == "RUNNING")

    async def stats(self) -> dict[str, EngineStats]:
        try:
            results = await self._handle.broadcast("stats").results_async(
                timeout_s=STATS_SECONDS, return_exceptions=True
            )
        except (RayServeException, TimeoutError):
            return {}
        return dict(result for result in results if not isinstance(result, BaseException))


class Routes:
    """The HTTP routes as a deployment, for a cluster. `kvplug serve` runs them in its own process instead."""

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings) -> None:
        confine_replica()
        self._api = Api(Replicas(handle), settings, os.environ.get(API_KEY_VARIABLE))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app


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
    return deployment(Model).bind(settings, fingerprint(settings), error_file)


def routes(settings: Settings) -> serve.Application:
    """Return the HTTP routes in front of the replicas, for a cluster."""
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 0},
        # More than the routes admit, so that a refusal comes from them, in OpenAI's shape, and not from Serve.
        max_ongoing_requests=settings.capacity + 1024,
        logging_config=QUIET,
    )
    return deployment(serve.ingress()(Routes)).bind(replicas(settings), settings)
