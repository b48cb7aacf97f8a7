"""The HTTP server of `kvplug serve`."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import psutil
import uvicorn

from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug_serve.api import Api
from kvplug_serve.ray.local import deployed, local_ray
from kvplug_serve.settings import Settings


class Server(uvicorn.Server):
    """A uvicorn server that ends the open requests when it is told to stop."""

    def __init__(self, api: Api) -> None:
        # The timeout is for clients that do not read their last event.
        super().__init__(uvicorn.Config(api, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=5))
        self._api = api

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._api.close()
        super().handle_exit(sig, frame)


def shared_cores(replicas: int) -> int:
    """Return each replica's share of the physical cores, which are what ONNX Runtime counts."""
    return max(1, min(core_count(), psutil.cpu_count(logical=False) or core_count()) // replicas)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = error.__context__ or error  # create_server wraps bind's error in one that repeats the address
        raise KvplugError(f"Cannot listen on port {port} of {host}: {cause}. Change --port or --host.") from None


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def run(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Start Ray and the replicas, and serve until Ctrl-C or SIGTERM."""
    _on_stop_signals(_interrupt)
    with suppress(KeyboardInterrupt), local_ray(settings):
        # Ray has taken SIGTERM. uvicorn takes both while it runs, and then passes them on.
        _on_stop_signals(_interrupt)
        with deployed(settings) as backend:
            on_ready()
            Server(Api(backend, settings)).run([listener])


def _interrupt(*_: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    _on_stop_signals(lambda *_: None)
    raise KeyboardInterrupt


def _on_stop_signals(handler: Callable[..., None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
