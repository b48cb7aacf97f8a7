"""One HTTP request and its response, over ASGI."""

import asyncio
import json
from collections.abc import Iterable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvplug_serve.protocol import ApiError
from kvplug_serve.replies import Json, error_body

UPLOAD_SECONDS = 60


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self._send = send
        self._started = self._ended = False
        self._uploaded = asyncio.Event()

    async def body(self, limit: int) -> bytes:
        """Read a JSON body of at most `limit` bytes."""
        # Any web page can post a form to localhost, but CORS keeps it from posting JSON.
        kind = self.request.headers.get("content-type", "")
        if kind.partition(";")[0].strip().lower() != "application/json":
            raise ApiError(400, f"Content-Type is {kind!r}, but must be 'application/json'.")
        body = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for part in self.request.stream():
                    body += part
                    if len(body) > limit:
                        raise ApiError(413, f"The body is larger than the limit of {limit} bytes.")
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {UPLOAD_SECONDS} seconds.") from None
        self._uploaded.set()
        return bytes(body)

    async def disconnection(self) -> None:
        """Wait for the client to disconnect. During the upload it is `body` that notices."""
        await self._uploaded.wait()
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def reply(self, content: Json, status: int = 200) -> None:
        self._started = self._ended = True
        headers = {"retry-after": "1"} if status in (429, 503) else {}
        response = Response(json.dumps(content), status, headers, "application/json")
        await response(self.request.scope, self.request.receive, self._send)

    async def events(self, events: Iterable[Json], last: bool = False) -> None:
        """Send server-sent events, and after the last ones OpenAI's end marker."""
        if not self._started:
            self._started = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        if last:
            self._ended = True
            text += "data: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    async def fail(self, error: ApiError) -> None:
        """Send an error. Once a stream has begun its status is fixed, so the error is its last event."""
        if not self._started:
            await self.reply(error_body(error), error.status)
        elif not self._ended:
            await self.events([error_body(error)], last=True)
