"""OpenAI's routes, as a FastAPI application."""

import asyncio
import reprlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from kvplug_serve.bodies import ChatBody, CompletionBody
from kvplug_serve.exchange import END_OF_STREAM, json_response, server_sent
from kvplug_serve.guard import Gate, Guard, check_api_key
from kvplug_serve.logprobs import count_logprobs
from kvplug_serve.metrics import Metrics
from kvplug_serve.protocol import LARGE_BODY_BYTES, ApiError, Backend, CompletionRequest, Delta, DeltaStream
from kvplug_serve.replies import Reply, error_body
from kvplug_serve.settings import Settings

ROUTES = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models, GET /metrics and GET /health"
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
QUICK_LOGPROBS = 2048  # more take over some milliseconds to write as JSON


class Api:
    """Routes HTTP requests to a backend, within the bounds of the settings. `app` is the ASGI application."""

    def __init__(self, backend: Backend, settings: Settings, api_key: str | None = None) -> None:
        check_api_key(api_key)
        self._backend = backend
        self._gate = Gate(settings, Metrics(), api_key)
        self._model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "kvplug"}
        self._large_bodies = ThreadPoolExecutor(1)
        self.settings = settings
        self.app = FastAPI(openapi_url=None, redirect_slashes=False)
        self.app.add_middleware(Guard, gate=self._gate)
        self.app.exception_handler(HTTPException)(_no_route)
        self.app.post("/v1/completions")(self._completions)
        self.app.post("/v1/chat/completions")(self._chat)
        self.app.get("/v1/models")(self._models)
        self.app.get("/v1/models/{name:path}")(self._one_model)
        self.app.get("/metrics")(self._metrics)
        self.app.get("/health")(self._health)

    def close(self) -> None:
        """End every request with an error."""
        self._gate.closed.set()

    async def _completions(self, http: Request) -> Response:
        return await self._answer(CompletionBody, await http.body())

    async def _chat(self, http: Request) -> Response:
        return await self._answer(ChatBody, await http.body())

    async def _answer(self, kind: type[CompletionBody | ChatBody], data: bytes) -> Response:
        # FastAPI would validate a body on the event loop, where a large one can stop every stream for a second.
        if len(data) > LARGE_BODY_BYTES:
            request = await asyncio.wrap_future(self._large_bodies.submit(self._read, kind, data))
        else:
            request = self._read(kind, data)
        return Answer(request, self._backend, self._gate)

    def _read(self, kind: type[CompletionBody | ChatBody], data: bytes) -> CompletionRequest:
        body = kind.from_json(data)
        if body.model is not None:
            self._check_model(body.model)
        return body.request()._replace(body_bytes=len(data))

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._model)

    async def _metrics(self) -> Response:
        text = self._gate.metrics.exposition(self._gate.requests, await self._backend.stats())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _health(self) -> Response:
        if not (replicas := await self._backend.replicas()):
            raise ApiError(503, "No replica is running.", code="no_replica")
        return json_response({"replicas": replicas, "requests": self._gate.requests})

    def _check_model(self, asked: str) -> None:
        if asked != self.settings.name:
            problem = f"model is {reprlib.repr(asked)}, but this server has {self.settings.name!r}."
            raise ApiError(404, problem, "model", "model_not_found")


class Answer(Response):
    """Runs a request while it is sent. Its status waits until the request runs, so a stream's bad prompt is a 400."""

    def __init__(self, request: CompletionRequest, backend: Backend, gate: Gate) -> None:
        super().__init__()
        self._request = request
        self._backend = backend
        self._gate = gate
        self._reply = Reply(request, gate.settings.name)
        self._timer = gate.metrics.timer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._backend.generate(self._request)) as stream:
            await self._wait_in_queue(stream)
            if self._request.stream:
                return await self._send_events(stream, send)
            async for deltas in stream:
                self._timer.observe(deltas)
                self._reply.collect(deltas)
        text = await _written(self._reply.whole, self._reply.collected_logprobs)
        await Response(text, media_type="application/json")(scope, receive, send)

    async def _wait_in_queue(self, stream: DeltaStream) -> None:
        seconds = self._gate.settings.queue_seconds
        try:
            with self._gate.metrics.queued.track_inprogress():
                async with asyncio.timeout(seconds):
                    await anext(stream)
        except TimeoutError:
            problem = f"No replica took the request within {seconds:g} seconds. Try again later."
            raise ApiError(503, problem, code="queue_timeout") from None

    async def _send_events(self, stream: DeltaStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await send({"type": "http.response.body", "body": server_sent(self._reply.opening()), "more_body": True})
        async for deltas in stream:
            self._timer.observe(deltas)
            if text := await _written(partial(self._events, deltas), count_logprobs(deltas)):
                await send({"type": "http.response.body", "body": text, "more_body": True})
        await send({"type": "http.response.body", "body": server_sent(self._reply.closing()) + END_OF_STREAM})

    def _events(self, deltas: list[Delta]) -> bytes:
        return server_sent(self._reply.events(deltas))


async def _written(write: Callable[[], bytes], logprobs: int) -> bytes:
    """Return what `write` does. With many logprobs it runs in a thread, so that other streams go on."""
    return await asyncio.to_thread(write) if logprobs > QUICK_LOGPROBS else write()


async def _no_route(http: Request, _: HTTPException) -> Response:
    error = ApiError(404, f"There is no {http.method} {http.scope['path']}. The routes are {ROUTES}.")
    return json_response(error_body(error), error.status)
