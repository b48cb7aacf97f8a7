"""The application, as Ray Serve runs it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

import kvplug
from kvplug_serve.api import Api
from kvplug_serve.async_engine import Engine
from kvplug_serve.jobs import ApiError, Job, Piece, Pieces
from kvplug_serve.ray.confinement import confine_replica
from kvplug_serve.ray.router import PrefixRouter
from kvplug_serve.settings import Settings

logger = logging.getLogger(__name__)
QUIET = {"enable_access_log": False}


class Model:
    """A replica."""

    def __init__(self, settings: Settings) -> None:
        confine_replica()
        here = ray.get_runtime_context().get_node_id()
        (cpus,) = (node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
        cache_tokens = settings.cache_size(neighbours=min(settings.replicas, int(cpus) // settings.cpus))
        llm = kvplug.LLM(
            settings.model,
            threads=settings.threads,
            backend=settings.backend,
            cache_tokens=cache_tokens,
            draft=settings.draft,
            draft_tokens=settings.draft_tokens,
        )
        self._engine = Engine(llm, settings.longest_answer(cache_tokens))

    async def answer(self, job: Job) -> AsyncIterator[list[Piece] | ApiError]:
        try:
            async with aclosing(self._engine.answer(job)) as lots:
                async for pieces in lots:
                    yield pieces
        except ApiError as error:
            # If it were raised, Ray would log a client's mistake as the replica's failure.
            yield error


class Replicas:
    """The routes' `Backend`."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._answer: Any = handle.options(method_name="answer", stream=True)

    async def answer(self, job: Job) -> Pieces:
        response = self._answer.remote(job)
        try:
            async for pieces in response:
                if isinstance(pieces, ApiError):
                    raise pieces
                yield pieces
        except (RayActorError, RayServeException, TaskCancelledError) as error:
            logger.warning("A request lost its replica: %s", str(error).partition("\n")[0])
            raise ApiError(503, "The replica that had the request stopped. Try again.", code="replica_lost") from None
        finally:
            response.cancel()

    async def replicas(self) -> int:
        status = await asyncio.to_thread(serve.status)
        deployment = status.applications[self._handle.app_name].deployments[self._handle.deployment_name]
        return sum(count for state, count in deployment.replica_states.items() if state == "RUNNING")


class Routes:
    """On a cluster the routes are a deployment. `kvplug serve` runs them in its own process."""

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings) -> None:
        confine_replica()
        self._api = Api(Replicas(handle), settings)

    def __serve_build_asgi_app__(self) -> Api:
        return self._api


def replicas(settings: Settings) -> serve.Application:
    deployment = serve.deployment(
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": settings.cpus, "num_gpus": settings.gpus},
        max_ongoing_requests=settings.max_running,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        # A model that does not load will not the next time. One that once ran is restarted without limit.
        max_constructor_retry_count=1,
        health_check_period_s=2,
        logging_config=QUIET,
    )
    return deployment(Model).bind(settings)


def routes(settings: Settings) -> serve.Application:
    """Return the HTTP routes in front of the replicas, for a cluster."""
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 0},
        # More than the routes admit, so that it is they that refuse a request, in OpenAI's shape.
        max_ongoing_requests=settings.capacity + 1024,
        logging_config=QUIET,
    )
    return deployment(serve.ingress()(Routes)).bind(replicas(settings), settings)
