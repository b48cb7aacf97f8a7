"""A Ray of our own, which ends with us."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from kvplug.errors import KvplugError
from kvplug_serve.jobs import Backend
from kvplug_serve.ray import confinement
from kvplug_serve.settings import Settings

ENVIRONMENT = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}  # it prints a native stack on SIGTERM
PATIENCE_SECONDS = 300
SYSTEM_CONFIG = {
    # No idle worker for each core, and no port for metrics.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    # On one machine, a process that is late is slow rather than lost.
    "agent_register_timeout_ms": PATIENCE_SECONDS * 1000,
    "worker_register_timeout_seconds": PATIENCE_SECONDS,
    "health_check_timeout_ms": PATIENCE_SECONDS * 1000,
}
OBJECT_STORE_BYTES = 256 << 20  # Ray's default is 30% of memory, and only long prompts pass through it


@contextmanager
def local_ray(settings: Settings) -> Iterator[None]:
    """With just the resources that the replicas reserve."""
    os.environ.update(ENVIRONMENT)
    with confinement.confined():
        import ray

        try:
            _start(settings)
            if (gpus := int(ray.cluster_resources().get("GPU", 0))) < settings.replicas * settings.gpus:
                raise KvplugError(f"Each replica takes a GPU: {settings.replicas} are needed, but Ray finds {gpus}.")
            yield
        finally:
            # Found first, since a worker whose parent has gone is no longer our descendant.
            processes = psutil.Process().children(recursive=True)
            try:
                ray.shutdown()
            finally:
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def _start(settings: Settings) -> None:
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=settings.replicas * settings.cpus,
            num_gpus=None if settings.gpus else 0,
            resources=dict(confinement.RESOURCES),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _system_config=dict(SYSTEM_CONFIG),
        )
    except SystemExit:  # from the handlers that Ray has for SIGTERM meanwhile
        raise KeyboardInterrupt from None


def deploy(settings: Settings) -> Backend:
    """Without Serve's HTTP proxy, which reads a body of any size into memory before the routes can refuse it."""
    from ray import serve

    from kvplug_serve.ray.deployments import Replicas, replicas

    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled")
    try:
        return Replicas(serve.run(replicas(settings), name="kvplug", route_prefix=None))
    except RuntimeError as error:
        # The cause is only in the deployment's status, as the text of a replica's traceback.
        applications = serve.status().applications.values()
        report = "\n".join(one.message for application in applications for one in application.deployments.values())
        causes = re.findall(r"^kvplug\.errors\.KvplugError: (.*)", report, re.MULTILINE)
        raise KvplugError(causes[-1] if causes else f"A replica could not start. {report or error}") from None
