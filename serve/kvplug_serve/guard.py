"""What stands in front of the routes: the API key, the queue's bound, cancellation, and errors in OpenAI's shape."""

import asyncio
import logging
import secrets
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvplug.errors import KvplugError
from kvplug_serve.exchange import Exchange
from kvplug_serve.metrics import Metrics
from kvplug_serve.protocol import ApiError
from kvplug_serve.settings import Settings

logger = logging.getLogger(__name__)
OPEN_PATH = "/health"
COMPLETION_PATHS = ("/v1/completions", "/v1/chat/completions")
CLIENT_LEFT = 499  # nginx's status for it, which is only counted


@dataclass
class Gate:
    """The state that the guard shares with the routes."""

    settings: Settings
    metrics: Metrics
    api_key: str | None = field(repr=False)
    requests: int = 0
    closed: asyncio.Event = field(default_factory=asyncio.Event)


def check_api_key(key: str | None) -> None:
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise KvplugError("The API key must be printable ASCII that is not empty, with no space at either end.")


class Guard:
    """ASGI middleware that admits a request, and cancels it if its client leaves or the server closes."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app = app
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = Exchange(scope, receive, send, self._gate.settings.stall_seconds)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        status = CLIENT_LEFT
        failure = None
        try:
            if path != OPEN_PATH:
                self._authenticate(exchange)
            if scope["method"] == "POST" and path in COMPLETION_PATHS:
                await self._admit(exchange)
            else:
                await self._app(scope, exchange.receive, exchange.send)
            status = exchange.status or status
        except ApiError as error:
            # A copy, since its traceback would hold the whole request for as long as the client does not read.
            failure = ApiError(error.status, error.message, error.param, error.code)
        except ClientDisconnect:
            pass
        except Exception:
            logger.exception("A request failed.")
            failure = ApiError(500, "The server failed. Its log has the cause.")
        if path in COMPLETION_PATHS:
            self._gate.metrics.responses.labels(failure.status if failure else status).inc()
        if failure:
            await exchange.fail(failure)

    def _authenticate(self, exchange: Exchange) -> None:
        if self._gate.api_key is None:
            return
        scheme, _, key = exchange.request.headers.get("authorization", "").partition(" ")
        if not (
            secrets.compare_digest(key.strip().encode(), self._gate.api_key.encode()) and scheme.lower() == "bearer"
        ):
            problem = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise ApiError(401, problem, code="invalid_api_key")

    async def _admit(self, exchange: Exchange) -> None:
        """Run a request if the queue has room. It is counted before its body is read, which bounds memory too."""
        gate = self._gate
        if gate.requests >= gate.settings.capacity:
            problem = f"The queue is full: {gate.requests} requests are running or waiting. Try again later."
            raise ApiError(429, problem, code="queue_full")
        gate.requests += 1
        try:
            await self._run_cancellably(exchange)
        finally:
            gate.requests -= 1

    async def _run_cancellably(self, exchange: Exchange) -> None:
        closed = self._gate.closed
        work = asyncio.create_task(self._run(exchange))
        tasks = [work, asyncio.create_task(exchange.disconnection()), asyncio.create_task(closed.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            if not work.done():
                await asyncio.wait([work])
        if exchange.ended:  # the end of a response is reported as a disconnection too
            return
        # The signal that stops the server may have reached its replicas first.
        if closed.is_set() and (work.cancelled() or work.exception()):
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if work.cancelled():
            raise ClientDisconnect
        work.result()

    async def _run(self, exchange: Exchange) -> None:
        await exchange.upload(self._gate.settings.max_body_bytes)
        await self._app(exchange.request.scope, exchange.receive, exchange.send)
