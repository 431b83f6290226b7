"""Answers requests for routes that this server lacks, with what to do instead."""

import re
from types import MappingProxyType

from fastapi import FastAPI, Request, Response

from leadout.server.refusals import Refusal

_ONLY_TEXT = "leadout only generates text; use a server that has a model for {}"
_ADAPTERS = "leadout loads no adapters; merge yours into the model, and serve the result"
_OLLAMA = (
    "leadout does not speak ollama's API; choose the client's OpenAI-compatible provider, "
    "with this server's address and /v1 as its base URL"
)
_PATHS = {
    _ONLY_TEXT.format(
        "embeddings"
    ): "/v1/embeddings /embeddings /embedding /api/embed /api/embeddings",
    _ONLY_TEXT.format("reranking"): "/v1/rerank /rerank /v1/reranking /reranking",
    _ONLY_TEXT.format("images"): "/v1/images/generations /v1/images/edits",
    _ONLY_TEXT.format("audio"): "/v1/audio/speech /v1/audio/transcriptions /v1/audio/translations",
    _ONLY_TEXT.format("moderation"): "/v1/moderations",
    _ADAPTERS: "/lora-adapters /v1/load_lora_adapter /v1/unload_lora_adapter",
    _OLLAMA: "/api/chat /api/generate /api/tags /api/show /api/ps /api/version",
    "leadout serves one model; start it again with another --model": "/api/pull /models/load",
    "for a file of prompts, run `leadout batch`": "/v1/batches /v1/files /v1/messages/batches",
    "POST the prompt to /v1/completions": "/completion /generate",
    "POST to /v1/completions, with prompt and suffix": "/infill",
}
ADVICE = MappingProxyType({path: text for text, paths in _PATHS.items() for path in paths.split()})
GENERATING = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions")


def add_other_routes(app: FastAPI) -> None:
    """These are real routes so that the request log shows their paths."""

    async def refuse(request: Request) -> Response:
        raise no_such_route(request, 404)

    for path in ADVICE:
        app.add_route(path, refuse, ["GET", "POST"])


def no_such_route(request: Request, status: int) -> Refusal:
    path = request.scope["path"]
    meant = "/v1" + re.sub(r"^(/+v1)*/*", "/", path).rstrip("/")
    if path in ADVICE:
        advice = ADVICE[path]
    elif meant != path and meant in (*GENERATING, "/v1/models"):
        advice = (
            f"the route is {meant}. OpenAI's clients need /v1 at the end of their base URL, "
            "and Anthropic's add it themselves"
        )
    else:
        advice = f"POST to {', '.join(GENERATING[:-1])} or {GENERATING[-1]}"
    return Refusal(f"there is no {request.method} {path[:80]}: {advice}", status=status)
