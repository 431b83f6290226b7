"""The app: the protocols' routes, those that describe the server, and the guards around them."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from leadout import __version__
from leadout.engine.cache_manager import PrefixReuse
from leadout.engine.inputs import Target
from leadout.engine.llm_engine import LLMEngine
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS
from leadout.loading.load import load_target
from leadout.model import describe
from leadout.sampling.recommended import recommended_sampling
from leadout.server.async_engine import AsyncEngine
from leadout.server.banner import model_line, setting_lines
from leadout.server.defaults import Defaults
from leadout.server.guard import Guard
from leadout.server.metrics import CountResponses
from leadout.server.other_routes import add_other_routes, no_such_route
from leadout.server.page import add_page
from leadout.server.protocols.reply import Served
from leadout.server.refusals import Refusal, log
from leadout.server.request_log import LogRequests
from leadout.server.routes import add_protocols
from leadout.server.settings import PREFIX_STORE_MEGABYTES, Access, ServerSettings
from leadout.settings import MEGABYTE
from leadout.speculation.drafters.protocol import Drafts

MIN_CONTEXT = 32  # tokens; a chat's template alone may take this many


def create_app(settings: ServerSettings) -> FastAPI:
    """Load the model, and serve it."""
    target, loader = load_target(settings.model, settings.loading, draft=settings.draft)
    log.info("%s", model_line(target))
    drafts = loader.load(settings.draft)
    log.info("draft: %s", drafts.description)
    checkpoint = loader.target and loader.target.checkpoint
    recommended = recommended_sampling(checkpoint.sampling_config) if checkpoint else {}
    return app_for(engine_for(target, drafts, settings), settings, recommended)


def engine_for(target: Target, drafts: Drafts, settings: ServerSettings) -> LLMEngine:
    folder, size = settings.prefix_store, settings.prefix_store_size or PREFIX_STORE_MEGABYTES
    reuse = PrefixReuse(page=PAGE_SLOTS, store=folder, store_bytes=size * MEGABYTE)
    engine = LLMEngine(target, drafts, settings.batch, reuse=reuse)
    # Clients are told the effective limit, so that an agent compacts before memory runs out.
    if (context := engine.caches.max_length) < min(MIN_CONTEXT, engine.inputs.context):
        raise LeadoutError(
            f"the memory for caches holds only {context} tokens; raise --cache-memory, "
            "free some memory, or use smaller weights"
        )
    engine.inputs = engine.inputs.within(context)
    if folder:
        log.info("prefix store: up to %s MB in %s", f"{size:,}", folder)
    return engine


def app_for(
    engine: LLMEngine, settings: ServerSettings, recommended: Mapping[str, Any] | None = None
) -> FastAPI:
    """`recommended` holds the publisher's sampling settings."""
    defaults = Defaults(settings, recommended or {})
    async_engine = AsyncEngine(engine, settings.batch.max_batch + settings.max_queue)
    target = engine.target
    served = Served(
        settings.served_name, target.digest, _fingerprint(target, settings), target.tokenizer
    )
    card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "leadout",
        "max_model_len": engine.inputs.context,
        **served.identity,
        "default_sampling": defaults.chat_sampling,
    }

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(async_engine.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.async_engine = async_engine
    add_page(app)
    add_protocols(app, async_engine, served, defaults)
    add_other_routes(app)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != served.name:
            message = f"this server has only the model {served.name!r}"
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
    paths = {route.path for route in app.routes if isinstance(route, Route)}
    app.add_middleware(LogRequests, paths=paths)
    for line in setting_lines(engine, defaults):
        log.info("%s", line)
    return app


def _guard(app: FastAPI, access: Access) -> None:
    app.add_middleware(Guard, access=access)
    if access.allow_origin:  # outside the guard, because a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allow_origin,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
        )


async def _refused(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return Refusal.of(error).response(request.scope["path"])
    response = no_such_route(request, error.status_code).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def _fingerprint(target: Target, settings: ServerSettings) -> str:
    """A hash of all that an answer depends on besides its request."""
    backend, loading = describe(target.model).backend, settings.loading
    parts = ["leadout", __version__, backend, (target.digest or "unknown")[:16]]
    parts += [loading.weights] if loading.weights else []
    parts += ["cache", loading.cache] if backend == "native" else []
    if flags := settings.prompt_and_sampling_flags:
        text = json.dumps(flags, sort_keys=True)
        parts += ["flags", hashlib.sha256(text.encode()).hexdigest()[:8]]
    return "-".join(parts)
