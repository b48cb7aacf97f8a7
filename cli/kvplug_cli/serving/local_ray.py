"""A Ray of our own, which ends with us."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from kvplug.errors import KvplugError, require
from kvplug_cli.serving import confinement
from kvplug_cli.serving.jobs import Backend
from kvplug_cli.serving.settings import Settings

ENVIRONMENT = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a native stack on SIGTERM
    # Ray's agent logs every second that it has no dashboard.
    "RAY_ROTATION_MAX_BYTES": str(8 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}
# No idle worker for each core, and no port for metrics.
SYSTEM_CONFIG = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
}
OBJECT_STORE_BYTES = 256 << 20  # Ray's default is 30% of memory, and only long prompts pass through it


@contextmanager
def local_ray(settings: Settings) -> Iterator[None]:
    """With just the resources that the replicas reserve."""
    confinement.set_environment()
    os.environ.update(ENVIRONMENT)
    require("ray.serve", "Serving", extra="serve", package="'ray[serve]'")
    import ray

    try:
        with confinement.without_extra_services():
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


def deploy(settings: Settings) -> Backend:
    """Without Serve's HTTP proxy, which reads a body of any size into memory before the routes can refuse it."""
    from ray import serve

    from kvplug_cli.serving.deployments import Replicas, replicas

    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled")
    try:
        return Replicas(serve.run(replicas(settings), name="kvplug", route_prefix=None))
    except RuntimeError as error:
        # Ray passes on only the text of a replica's traceback.
        causes = re.findall(r"^kvplug\.errors\.KvplugError: (.*)", str(error), re.MULTILINE)
        raise KvplugError(causes[-1] if causes else f"A replica could not start. {error}") from None
