"""Runs the app in this process, until a signal."""

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from leadout.errors import LeadoutError
from leadout.server.async_engine import AsyncEngine
from leadout.server.refusals import Refusal, log
from leadout.server.settings import STALL_SECONDS, Access

# By default the kernel would buffer megabytes for a client that has stopped reading.
SEND_BUFFER_BYTES = 2**16
GRACE_SECONDS = 2  # after the drain, to send an error to the clients that are left


def listen(access: Access) -> socket.socket:
    """Bind the port. This is separate from `run`, so that a port in use fails before the model
    loads."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            access.host, access.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise LeadoutError(
            f"cannot listen on {access.host[:80]} port {access.port}: {cause}; "
            "choose another --host or --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


def run(
    app: FastAPI, listener: socket.socket, drain_seconds: float, ready: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the answers under way. `ready` gets the URL."""
    server = _Server(app, drain_seconds)
    # uvicorn raises the signal again after draining. With its own handler set, we still exit 0.
    signals = signal.SIGTERM, signal.SIGINT
    previous = {number: signal.signal(number, server.handle_exit) for number in signals}
    host, port = listener.getsockname()[:2]
    try:
        ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        server.run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        app.state.async_engine.close()


class _Connection(H11Protocol):
    """Closes a connection that is stalled while no request is being answered.

    uvicorn waits for ever for a request's headers, and for a client to read the end of a reply.
    """

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._watch()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(STALL_SECONDS, self._close_if_stalled, unsent)

    def _close_if_stalled(self, unsent_before: int) -> None:
        transport, cycle = self.transport, self.cycle
        is_answering = cycle and not cycle.response_complete and not transport.is_closing()
        if is_answering or transport.get_write_buffer_size() < unsent_before:
            self._watch()
        else:
            transport.abort()


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            loop="asyncio",
            ws="none",
            log_config=None,
            log_level="critical",  # it would log every malformed request; the app logs its faults
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=int(drain_seconds) + GRACE_SECONDS,
        )
        super().__init__(config)
        self._async_engine: AsyncEngine = app.state.async_engine
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping; answers under way have %g seconds to finish", self._drain_seconds)
        refusal = Refusal("the server is shutting down; send the request again", status=503)
        asyncio.get_running_loop().call_later(
            self._drain_seconds, self._async_engine.engine.fail_all, refusal
        )
        await super().shutdown(sockets)
