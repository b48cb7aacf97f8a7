"""Starting a private Ray on this machine, and stopping it with all its processes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

from kvplug.errors import KvplugError
from kvplug_serve.protocol import Backend
from kvplug_serve.ray import confinement
from kvplug_serve.ray.reaper import reaped
from kvplug_serve.settings import Settings

TIMEOUT_SECONDS = 300
SYSTEM_CONFIG = {
    # No idle worker for each core, and no port for metrics.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    # On one machine, a process that is late is slow rather than lost.
    "agent_register_timeout_ms": TIMEOUT_SECONDS * 1000,
    "worker_register_timeout_seconds": TIMEOUT_SECONDS,
    "health_check_timeout_ms": TIMEOUT_SECONDS * 1000,
}
OBJECT_STORE_BYTES = 256 << 20  # Ray's default is 30% of memory, and only long prompts pass through it


@contextmanager
def local_ray(settings: Settings) -> Iterator[None]:
    """Run a confined Ray that has just the resources that the replicas reserve."""
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # that handler prints a native stack on SIGTERM
    with reaped(), confinement.confined():
        import ray

        try:
            _start(settings)
            if (gpus := int(ray.cluster_resources().get("GPU", 0))) < settings.replicas * settings.gpus:
                raise KvplugError(f"Each replica takes a GPU: {settings.replicas} are needed, but Ray finds {gpus}.")
            yield
        finally:
            ray.shutdown()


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


@contextmanager
def deployed(settings: Settings) -> Iterator[Backend]:
    """Start the replicas, or raise the reason why one could not load the model."""
    from ray import serve

    from kvplug_serve.ray.deployments import Replicas, replicas

    logging.getLogger("ray.serve").disabled = True
    # Serve's HTTP proxy would read a body of any size into memory before the routes could refuse it.
    serve.start(proxy_location="Disabled")
    # Serve passes on a constructor's exception only as the text of a traceback, so a replica writes its reason here.
    with NamedTemporaryFile("r", prefix="kvplug-") as error_file:
        try:
            handle = serve.run(replicas(settings, error_file.name), name="kvplug", route_prefix=None)
        except RuntimeError as error:
            applications = serve.status().applications.values()
            report = "\n".join(status.message for app in applications for status in app.deployments.values())
            raise KvplugError(error_file.read() or f"A replica could not start. {report or error}") from None
        yield Replicas(handle)
