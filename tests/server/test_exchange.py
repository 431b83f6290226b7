"""The app as a plain ASGI callable, where a test can hold or break a single pass."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from leadout.engine.llm_engine import LLMEngine
from leadout.loading.load import load_target
from leadout.server import exchange
from leadout.server.app import app_for
from leadout.server.settings import ServerSettings
from leadout.settings import LoadSettings
from tests.support.reply_shapes import TEXT
from tests.support.rig import Clock, TimedModel
from tests.support.serving import PATIENCE


@pytest.fixture
def model_and_app(long_llama):
    target, loader = load_target(long_llama, LoadSettings(threads=1))
    model = TimedModel(target.model, Clock(), 1)
    engine = LLMEngine(replace(target, model=model), loader.load(None))
    app = app_for(engine, ServerSettings(model="tiny"))
    yield model, app
    app.state.async_engine.close()


async def call(app, body, leave=None, reads=True):
    """The messages that the app sends. The client disconnects once `leave` is set."""
    unsent, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        if unsent:
            return unsent.pop()
        await (asyncio.to_thread(leave.wait, PATIENCE) if leave else asyncio.Future())
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)
        if not reads and "body" in message:
            await asyncio.Future()

    scope = {"type": "http", "method": "POST", "path": TEXT, "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    await asyncio.wait_for(app(scope, receive, send), PATIENCE)
    return sent


def status(app, **body):
    return asyncio.run(call(app, {"prompt": "a", "seed": 0} | body))[0]["status"]


@pytest.mark.parametrize("prompt", [[7], [7] * 5000], ids=["writing", "reading the prompt"])
def test_the_pass_during_a_disconnect_is_the_last(model_and_app, prompt):
    (model, app), passes = model_and_app, []
    forward, in_pass, released = model.forward, threading.Event(), threading.Event()

    def held_at_the_third(spans):
        passes.append(len(spans))
        if len(passes) == 3:
            in_pass.set()
            released.wait(PATIENCE)
        return forward(spans)

    model.forward = held_at_the_third
    asyncio.run(call(app, {"prompt": prompt, "max_tokens": 999, "seed": 0}, leave=in_pass))
    released.set()
    assert status(app, max_tokens=1) == 200
    assert passes == [1, 1, 1, 1]


def test_a_client_that_never_reads_is_dropped(model_and_app, monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.05)
    _, app = model_and_app
    body = {"prompt": "a", "max_tokens": 9999, "min_tokens": 9999, "stream": True}
    assert len(asyncio.run(call(app, body, reads=False))) == 2
    assert status(app) == 200
    assert app.state.async_engine.engine.scheduler.running == 0


def test_comments_keep_a_stream_alive_during_a_prefill(model_and_app, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    (model, app), sent = model_and_app, []
    forward, commented = model.forward, threading.Event()
    model.forward = lambda spans: commented.wait(PATIENCE) and forward(spans)

    async def watched(scope, receive, send):
        async def watch(message):
            sent.append(message.get("body", b""))
            if sent.count(b": keep-alive\n\n") == 2:
                commented.set()

        await app(scope, receive, watch)

    asyncio.run(call(watched, {"prompt": "a", "max_tokens": 1, "stream": True}))
    assert b"".join(sent).startswith(b": keep-alive\n\n" * 2)
    assert b"".join(sent).endswith(b"data: [DONE]\n\n")


def test_a_fault_of_the_engine_goes_to_the_log_and_the_next_request_is_served(
    model_and_app, caplog
):
    model, app = model_and_app
    model.failure = RuntimeError("an inner detail")
    start, body = asyncio.run(call(app, {"prompt": "a"}))
    assert (start["status"], json.loads(body["body"])["error"]["type"]) == (500, "server_error")
    assert b"inner detail" not in body["body"]
    assert "RuntimeError: an inner detail" in caplog.text
    assert status(app) == 200


@pytest.mark.parametrize("fault", [RuntimeError, SystemExit])
def test_a_fault_of_the_engine_loop_fails_the_waiting_and_shows_in_health(
    model_and_app, monkeypatch, fault
):
    def broken(**_):
        raise fault

    _, app = model_and_app
    http = TestClient(app, base_url="http://localhost")
    with monkeypatch.context() as patch:
        patch.setattr(app.state.async_engine.engine.scheduler, "schedule", broken)
        assert status(app) == 500
    health = http.get("/health")
    assert (health.status_code, health.json()["cause"]) == (503, fault.__name__)
    assert status(app) == 200
    assert http.get("/health").json() == {"status": "ok"}
