"""One HTTP request and its response, with the limits on its body and on a client that does not read."""

import asyncio
import json
from collections.abc import Iterable

from fastapi import Request, Response
from starlette.types import Message, Receive, Scope, Send

from kvplug_serve.protocol import ApiError, Json
from kvplug_serve.replies import error_body

UPLOAD_SECONDS = 60
END_OF_STREAM = b"data: [DONE]\n\n"


def json_response(content: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else {"www-authenticate": "Bearer"} if status == 401 else {}
    return Response(json.dumps(content), status, headers, "application/json")


def server_sent(events: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


class Exchange:
    """Stands between the server and a route, to which it gives its own `receive` and `send`."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, stall_seconds: float) -> None:
        self.request = Request(scope, receive)
        self.status: int | None = None
        self.ended = False  # whether the whole response was sent
        self._send = send
        self._stall_seconds = stall_seconds
        self._body = b""
        self._uploaded = asyncio.Event()

    async def upload(self, limit: int) -> None:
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
        self._body = bytes(body)
        self._uploaded.set()

    async def disconnection(self) -> None:
        """Wait for the client to disconnect. During the upload it is `upload` that notices."""
        await self._uploaded.wait()
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def receive(self) -> Message:
        return {"type": "http.request", "body": self._body}

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._send(message)
        except TimeoutError:
            problem = f"The client fell more than {self._stall_seconds:g} seconds behind in reading the answer."
            raise ApiError(408, problem, code="client_stalled") from None
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.ended = not message.get("more_body")

    async def fail(self, error: ApiError) -> None:
        """Send an error. Once a stream has begun its status is fixed, so the error is its last event."""
        if self.status is None:
            await json_response(error_body(error), error.status)(self.request.scope, self.receive, self._send)
        elif not self.ended:
            await self._send({"type": "http.response.body", "body": server_sent([error_body(error)]) + END_OF_STREAM})
