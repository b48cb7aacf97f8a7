"""OpenAI's routes, as an ASGI application."""

import asyncio
import logging
import time
from contextlib import aclosing

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvplug_serve.exchange import Exchange
from kvplug_serve.parsing import check_model, parse
from kvplug_serve.protocol import ApiError, Backend
from kvplug_serve.replies import Reply
from kvplug_serve.settings import Settings

logger = logging.getLogger(__name__)


class Api:
    """Routes HTTP requests to a backend, within the bounds of the settings."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._settings = settings
        self._model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "kvplug"}
        self._requests = 0
        self._closed = asyncio.Event()

    def close(self) -> None:
        """End every request with an error."""
        self._closed.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        exchange = Exchange(scope, receive, send)
        try:
            await self._route_cancellably(exchange, scope["path"].removeprefix(scope.get("root_path", "")))
        except ApiError as error:
            await exchange.fail(error)
        except ClientDisconnect:
            pass
        except Exception:
            logger.exception("A request failed.")
            await exchange.fail(ApiError(500, "The server failed. Its log has the cause."))

    async def _route_cancellably(self, exchange: Exchange, path: str) -> None:
        """Handle a request, but cancel it if the client leaves or the server closes."""
        work = asyncio.create_task(self._route(exchange, path))
        tasks = [work, asyncio.create_task(exchange.disconnection()), asyncio.create_task(self._closed.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        # The signal that stops the server may have reached its replicas first.
        if self._closed.is_set() and (work.cancelled() or work.exception()):
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if not work.cancelled():
            work.result()

    async def _route(self, exchange: Exchange, path: str) -> None:
        match exchange.request.method, path:
            case "POST", "/v1/completions" | "/v1/chat/completions":
                await self._admit(exchange, chat="chat" in path)
            case "GET", "/v1/models":
                await exchange.reply({"object": "list", "data": [self._model]})
            case "GET", _ if path.startswith("/v1/models/"):
                check_model(path.removeprefix("/v1/models/"), self._settings.name)
                await exchange.reply(self._model)
            case "GET", "/health":
                if not (replicas := await self._backend.replicas()):
                    raise ApiError(503, "No replica is running.", code="no_replica")
                await exchange.reply({"replicas": replicas, "requests": self._requests})
            case method, _:
                raise ApiError(
                    404,
                    f"There is no {method} {path}. The routes are "
                    "POST /v1/completions, POST /v1/chat/completions, GET /v1/models and GET /health.",
                )

    async def _admit(self, exchange: Exchange, chat: bool) -> None:
        """Complete a request if the queue has room. It is counted before its body is read, which bounds memory too."""
        if self._requests >= self._settings.capacity:
            raise ApiError(
                429,
                f"The queue is full: {self._requests} requests are running or waiting. Try again later.",
                code="queue_full",
            )
        self._requests += 1
        try:
            await self._complete(exchange, chat)
        finally:
            self._requests -= 1

    async def _complete(self, exchange: Exchange, chat: bool) -> None:
        body = await exchange.body(self._settings.max_body_bytes)
        request = await asyncio.to_thread(parse, body, chat, self._settings.name)
        reply = Reply(request, self._settings.name)
        async with aclosing(self._backend.generate(request)) as stream:
            # No status is sent until a replica has accepted the request, so that a stream's bad prompt is a 400 too.
            try:
                async with asyncio.timeout(self._settings.queue_seconds):
                    await anext(stream)
            except TimeoutError:
                raise ApiError(
                    503,
                    f"No replica took the request within {self._settings.queue_seconds:g} seconds. Try again later.",
                    code="queue_timeout",
                ) from None
            if request.stream:
                await exchange.events(reply.opening())
                async for chunks in stream:
                    await exchange.events(reply.events(chunks))
                await exchange.events(reply.closing(), last=True)
            else:
                await exchange.reply(reply.whole([chunk async for chunks in stream for chunk in chunks]))
