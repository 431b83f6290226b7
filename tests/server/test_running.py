"""Connections that stall, against a real socket."""

import asyncio
import socket

import pytest
from fastapi import FastAPI, Response

from leadout.server import running
from leadout.server.settings import Access
from tests.support.serving import PATIENCE

STALL = 0.05
GET = b"GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def with_connection(talk):
    """Runs `talk(reader, writer)`, and then waits until the server has closed the connection."""
    app = FastAPI()
    app.state.async_engine = None

    @app.get("/slow")
    async def slow():
        await asyncio.sleep(4 * STALL)
        return "late"

    @app.get("/large")
    async def large():
        return Response(bytes(2**22))

    server = running._Server(app, 0)
    server.config.load()
    server.config.timeout_keep_alive = 2 * PATIENCE
    server.lifespan = server.config.lifespan_class(server.config)
    with running.listen(Access(port=0)) as listener:
        await server.startup([listener])
        connections, client = server.server_state.connections, socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(listener.getsockname())
        reader, writer = await asyncio.open_connection(sock=client)
        async with asyncio.timeout(PATIENCE):
            while not connections:
                await asyncio.sleep(0)
            await talk(reader, writer)
            while connections:
                await asyncio.sleep(0.01)
        writer.close()
        server.servers[0].close()
        await server.lifespan.shutdown()


@pytest.fixture(autouse=True)
def short_stall(monkeypatch):
    monkeypatch.setattr(running, "STALL_SECONDS", STALL)


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HTTP/1.1\r\nHo", GET % b"large"],
    ids=["nothing", "half its headers", "a request whose reply it does not read"],
)
def test_a_connection_is_closed_after_it_sends(sent):
    async def talk(reader, writer):
        writer.write(sent)

    asyncio.run(with_connection(talk))


def test_a_slow_answer_is_no_stall_but_half_of_the_next_request_is():
    async def talk(reader, writer):
        writer.write(GET % b"slow")
        await reader.readuntil(b'"late"')
        writer.write(b"GET / HT")

    asyncio.run(with_connection(talk))
