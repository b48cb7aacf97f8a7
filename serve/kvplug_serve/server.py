"""The HTTP server of `kvplug serve`."""

import gc
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

import psutil
import uvicorn

from kvplug.machine import core_count
from kvplug_serve.api import Api
from kvplug_serve.connections import FAREWELL_SECONDS, dropping_after
from kvplug_serve.protocol import Backend
from kvplug_serve.ray.local import deployed, local_ray
from kvplug_serve.replica import InProcess, fingerprint, load_replica
from kvplug_serve.settings import Settings


class Server(uvicorn.Server):
    """A uvicorn server that ends the open requests when it is told to stop."""

    def __init__(self, api: Api) -> None:
        config = uvicorn.Config(
            api.app,
            # A client that was dropped has as long again to read why.
            http=dropping_after(2 * api.settings.stall_seconds),
            lifespan="off",
            ws="none",
            log_level="error",
            timeout_graceful_shutdown=2 * FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._api = api

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._api.close()
        super().handle_exit(sig, frame)


def shared_cores(replicas: int) -> int:
    """Return each replica's share of the physical cores, which are what ONNX Runtime counts."""
    return max(1, min(core_count(), psutil.cpu_count(logical=False) or core_count()) // replicas)


def run(settings: Settings, listener: socket.socket, api_key: str | None, on_ready: Callable[[], None]) -> None:
    """Start the replicas, and serve until Ctrl-C or SIGTERM."""
    _on_stop_signals(_interrupt)
    with suppress(KeyboardInterrupt), _backend(settings) as backend:
        server = Server(Api(backend, settings, api_key))
        gc.freeze()  # a full collection stops every stream, and need not go through what was loaded
        on_ready()
        server.run([listener])  # uvicorn takes both signals while it runs, and then passes them on


@contextmanager
def _backend(settings: Settings) -> Iterator[Backend]:
    if settings.replicas == 1:
        yield InProcess(load_replica(settings, 1, fingerprint(settings)), settings.max_running)
        return
    with local_ray(settings):
        _on_stop_signals(_interrupt)  # Ray has taken SIGTERM
        with deployed(settings) as backend:
            yield backend


def _interrupt(*_: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    _on_stop_signals(lambda *_: None)
    raise KeyboardInterrupt


def _on_stop_signals(handler: Callable[..., None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
