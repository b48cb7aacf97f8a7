"""One HTTP request and its response, over ASGI."""

import asyncio
import json
from collections.abc import Iterable

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from kvplug_serve.jobs import ApiError
from kvplug_serve.replies import Json, error_body

UPLOAD_SECONDS = 60


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self._started = self._ended = False
        self._uploaded = asyncio.Event()

    async def body(self, limit: int) -> bytes:
        # A web page can post a form to localhost, but JSON only with the server's leave.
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
        """Returns when the client leaves. Until the body is in, `body` notices that."""
        await self._uploaded.wait()
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def reply(self, content: Json, status: int = 200) -> None:
        body = json.dumps(content).encode()
        retry = {"retry-after": "1"} if status in (429, 503) else {}
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body)), **retry})
        await self._write(body, last=True)

    async def events(self, events: Iterable[Json], last: bool = False) -> None:
        if not self._started:
            await self._start(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})
        lines = [*map(json.dumps, events), *["[DONE]"] * last]
        await self._write("".join(f"data: {line}\n\n" for line in lines).encode(), last)

    async def fail(self, error: ApiError) -> None:
        """Once a stream has begun its status is fixed, and the error is its last event."""
        if not self._started:
            await self.reply(error_body(error), error.status)
        elif not self._ended:
            await self.events([error_body(error)], last=True)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self._started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, body: bytes, last: bool) -> None:
        self._ended = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
