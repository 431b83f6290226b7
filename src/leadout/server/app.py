"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from leadout import __version__
from leadout.backends.base import describe
from leadout.engine.llm_engine import LLMEngine
from leadout.loading.load import load_target
from leadout.model import Model
from leadout.server.async_engine import AsyncEngine
from leadout.server.bodies import receive_body
from leadout.server.chat import Chat
from leadout.server.completions import Completions
from leadout.server.exchange import Exchange
from leadout.server.guard import Guard
from leadout.server.metrics import CountResponses
from leadout.server.page import page
from leadout.server.refusals import Refusal, log
from leadout.server.replies import Identity
from leadout.server.schema import ChatBody, CompletionBody
from leadout.server.settings import Access, ServerSettings


def create_app(settings: ServerSettings) -> FastAPI:
    """Load the model, and serve it."""
    target, loader = load_target(settings.model, settings.loading)
    drafts = loader.load(settings.draft)
    log.info("draft: %s", drafts.description)
    return app_for(LLMEngine(target, drafts, limits=settings.batch), settings)


def app_for(engine: LLMEngine, settings: ServerSettings) -> FastAPI:
    async_engine = AsyncEngine(engine, settings.batch.max_batch + settings.max_queue)
    identity = Identity(settings.served_name, _fingerprint(engine.target.model, settings))
    chat = Chat(engine, identity, settings.chat_template)
    completions = Completions(engine, identity)
    card = {
        "id": identity.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "leadout",
        "max_model_len": engine.target.model.context_length,
    }

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(async_engine.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.async_engine = async_engine
    app.get("/")(page)

    @app.post("/v1/chat/completions")
    async def chat_completion(request: Request) -> Response:
        return Exchange(async_engine, ChatBody, chat.prepare, await receive_body(request))

    @app.post("/v1/completions")
    async def text_completion(request: Request) -> Response:
        return Exchange(
            async_engine, CompletionBody, completions.prepare, await receive_body(request)
        )

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != identity.model:
            message = f"this server has only the model {identity.model!r}"
            raise Refusal(message, "model", status=404, code="model_not_found")
        return card

    @app.get("/health")
    async def health() -> Response:
        if fault := async_engine.fault:
            return JSONResponse({"status": "failed", "cause": fault}, status_code=503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            generate_latest(async_engine.metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    app.add_exception_handler(Refusal, _refused)
    app.add_exception_handler(HTTPException, _refused)
    _guard(app, settings.access)
    app.add_middleware(CountResponses, metrics=async_engine.metrics)
    return app


def _guard(app: FastAPI, access: Access) -> None:
    app.add_middleware(Guard, access=access)
    if access.allow_origin:  # outside the guard, as a browser asks first without the key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allow_origin,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
        )


async def _refused(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return Refusal.of(error).response()
    response = Refusal(
        f"there is no {request.method} {request.scope['path'][:80]}; "
        "use POST /v1/chat/completions, POST /v1/completions or GET /v1/models",
        status=error.status_code,
    ).response()
    response.headers.update(error.headers or {})
    return response


def _fingerprint(model: Model, settings: ServerSettings) -> str:
    """With the model's name, all that an answer depends on besides its request."""
    backend, weights = describe(model).backend, (describe(model).weight_format or "stored").lower()
    cache = f"-cache-{settings.loading.cache}" if backend == "native" else ""
    return f"leadout-{__version__}-{backend}-{weights}{cache}"
