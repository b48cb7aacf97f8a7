"""OpenAI's routes, as an ASGI application."""

import asyncio
import logging
import time
from contextlib import aclosing

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvplug_serve.exchange import Exchange
from kvplug_serve.jobs import ApiError, Backend, Pieces
from kvplug_serve.parsing import check_model, parse
from kvplug_serve.replies import Reply
from kvplug_serve.settings import Settings

logger = logging.getLogger(__name__)


class Api:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend, self._settings = backend, settings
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
            await self._until_unwanted(exchange, scope["path"].removeprefix(scope.get("root_path", "")))
        except ApiError as error:
            await exchange.fail(error)
        except ClientDisconnect:
            pass
        except Exception:
            logger.exception("A request failed.")
            await exchange.fail(ApiError(500, "The server failed. Its log has the cause."))

    async def _until_unwanted(self, exchange: Exchange, path: str) -> None:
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
                routes = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models and GET /health"
                raise ApiError(404, f"There is no {method} {path}. The routes are {routes}.")

    async def _admit(self, exchange: Exchange, chat: bool) -> None:
        """A request takes its place before its body is read, so that the bound holds for memory too."""
        if self._requests >= self._settings.capacity:
            message = f"The queue is full: {self._requests} requests are running or waiting. Try again later."
            raise ApiError(429, message, code="queue_full")
        self._requests += 1
        try:
            await self._complete(exchange, chat)
        finally:
            self._requests -= 1

    async def _complete(self, exchange: Exchange, chat: bool) -> None:
        body = await exchange.body(self._settings.max_body_bytes)
        call = await asyncio.to_thread(parse, body, chat, self._settings.name)
        reply = Reply(call, self._settings.name)
        async with aclosing(self._backend.answer(call.job)) as lots:
            await self._accepted(lots)
            if call.stream:
                await exchange.events(reply.opening())
                async for pieces in lots:
                    await exchange.events(reply.events(pieces))
                await exchange.events(reply.closing(), last=True)
            else:
                await exchange.reply(reply.whole([piece async for pieces in lots for piece in pieces]))

    async def _accepted(self, lots: Pieces) -> None:
        """No status is sent before this, so that a stream's bad prompt is a 400 too."""
        try:
            async with asyncio.timeout(self._settings.queue_seconds):
                await anext(lots)
        except TimeoutError:
            message = f"No replica took the request within {self._settings.queue_seconds:g} seconds. Try again later."
            raise ApiError(503, message, code="queue_timeout") from None
