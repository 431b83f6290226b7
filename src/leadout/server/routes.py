"""The routes of the protocols."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from leadout.server.async_engine import AsyncEngine
from leadout.server.bodies import UnknownFields, parse_body, receive_body
from leadout.server.chat_format import ChatFormat
from leadout.server.exchange import Exchange, as_json
from leadout.server.generation import Generator
from leadout.server.protocols.completions.bodies import ChatBody, CompletionBody
from leadout.server.protocols.completions.chat import ChatReply
from leadout.server.protocols.completions.text import TextReply
from leadout.server.protocols.fields import Json
from leadout.server.protocols.messages.bodies import CountBody, MessageBody
from leadout.server.protocols.messages.reply import MessageReply
from leadout.server.protocols.reply import Reply, Served
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.protocols.responses.reply import ResponseReply
from leadout.server.protocols.responses.store import ResponseStore
from leadout.server.protocols.tokens import (
    DetokenizeBody,
    TokenizeBody,
    detokenize,
    tokenize,
    tokenizer_info,
)
from leadout.server.refusals import Refusal
from leadout.server.settings import ServerSettings

B = TypeVar("B", bound=BaseModel)


def add_protocols(
    app: FastAPI, async_engine: AsyncEngine, served: Served, settings: ServerSettings
) -> None:
    engine, unknown = async_engine.engine, UnknownFields(settings.strict_fields)
    chat_format, store = ChatFormat(engine, settings.chat_template, unknown), ResponseStore()
    generator = Generator(engine, chat_format)

    def generates(path: str, schema: type[B], reply: Callable[[B], Reply]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            body = await receive_body(request)
            return Exchange(
                async_engine, generator, lambda: reply(parse_body(schema, body, unknown))
            )

    def computes(path: str, schema: type[B], result: Callable[[B], Json]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            body = await receive_body(request)
            try:
                text = await asyncio.to_thread(
                    lambda: as_json(result(parse_body(schema, body, unknown)))
                )
            except Exception as error:
                raise Refusal.of(error) from None
            return Response(text, media_type="application/json")

    def count_message(body: CountBody) -> Json:
        return {"input_tokens": len(chat_format.prompt(body.conversation()).tokens)}

    def count_response(body: ResponseBody) -> Json:
        prompt = chat_format.prompt(body.as_conversation(store.conversation(body)))
        return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}

    generates("/v1/chat/completions", ChatBody, lambda body: ChatReply(body, served))
    generates("/v1/completions", CompletionBody, lambda body: TextReply(body, served))
    generates("/v1/responses", ResponseBody, lambda body: ResponseReply(body, served, store))
    generates("/v1/messages", MessageBody, lambda body: MessageReply(body, served))
    computes("/v1/responses/input_tokens", ResponseBody, count_response)
    computes("/v1/messages/count_tokens", CountBody, count_message)
    computes("/tokenize", TokenizeBody, lambda body: tokenize(body, engine, chat_format))
    computes("/detokenize", DetokenizeBody, lambda body: detokenize(body, engine))

    @app.get("/tokenizer_info")
    async def about_tokenizer() -> Json:
        return tokenizer_info(served.tokenizer, settings.chat_template)

    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str) -> Response:
        return Response(store.response(response_id), media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Json:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}
