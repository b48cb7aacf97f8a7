"""The listening socket, and connections whose clients have stopped reading."""

import asyncio
import ipaddress
import socket

from uvicorn.protocols.http.h11_impl import H11Protocol

from kvplug.errors import KvplugError

# Linux would take megabytes, which are minutes of a stream, before a client is seen not to read.
SEND_BUFFER_BYTES = 1 << 17
FAREWELL_SECONDS = 3  # for a client to read its last event, once the server stops


def listen(host: str, port: int, beyond_loopback: bool = False) -> socket.socket:
    """Open the server's socket. An address that other machines can reach is refused, unless that is allowed."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # It is resolved once, so that the address that is checked is the one that is bound.
        (*_, address), *_ = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        if not (beyond_loopback or ipaddress.ip_address(address[0]).is_loopback):
            raise KvplugError(
                f"--host {host} would let other machines use the server without a key. "
                "Set KVPLUG_API_KEY or --api-key, or give --allow-unauthenticated."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, ValueError) as error:
        cause = error.__context__ or error  # create_server wraps bind's error in one that repeats the address
        raise KvplugError(f"Cannot listen on port {port} of {host}: {cause}. Change --port or --host.") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)  # its connections inherit that
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def dropping_after(seconds: float) -> type[asyncio.Protocol]:
    """Return an HTTP protocol that resets a connection whose client reads nothing for so long.

    uvicorn by itself would keep the socket and the unsent answer for ever.
    """

    # Unlike httptools, h11 limits the size of a request's headers, which are read before the key is checked.
    class Protocol(H11Protocol):
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(high=0)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._stop_watching()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_watching()

        def shutdown(self) -> None:
            super().shutdown()
            self.loop.call_later(FAREWELL_SECONDS, self.transport.abort)

        def _watch(self) -> None:
            self._deadline = self.loop.call_later(seconds, self._check, self.transport.get_write_buffer_size())

        def _check(self, unsent: int) -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._watch()
            else:
                self.transport.abort()

        def _stop_watching(self) -> None:
            if self._deadline:
                self._deadline.cancel()

    return Protocol
