"""The routes of the protocols."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from leadout.server.async_engine import AsyncEngine
from leadout.server.bodies import UnknownFields, json_object, receive_body, validated
from leadout.server.chat_format import ChatFormat
from leadout.server.defaults import Defaults
from leadout.server.exchange import Exchange, as_json
from leadout.server.generation import Generator
from leadout.server.protocols.completions.bodies import ChatBody, CompletionBody
from leadout.server.protocols.completions.chat import ChatReply
from leadout.server.protocols.completions.text import TextReply
from leadout.server.protocols.dialects import translated
from leadout.server.protocols.fields import Json, SamplingFields
from leadout.server.protocols.messages.bodies import CountBody, MessageBody
from leadout.server.protocols.messages.reply import MessageReply
from leadout.server.protocols.reply import Reply, Served
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.protocols.responses.reply import ResponseReply
from leadout.server.protocols.responses.store import ResponseStore
from leadout.server.refusals import Refusal, within_context
from leadout.server.tokenizing import (
    DetokenizeBody,
    TokenizeBody,
    detokenize,
    tokenize,
    tokenizer_info,
)

B = TypeVar("B", bound=BaseModel)
S = TypeVar("S", bound=SamplingFields)


def add_protocols(
    app: FastAPI, async_engine: AsyncEngine, served: Served, defaults: Defaults
) -> None:
    settings = defaults.settings
    engine, unknown = async_engine.engine, UnknownFields(settings.strict_fields)
    chat_format, store = ChatFormat(engine, settings.chat_template, unknown), ResponseStore()
    generator = Generator(engine, chat_format, defaults)
    defaults.check(engine.target.tokenizer, generator.prompt)

    def generates(path: str, schema: type[S], reply: Callable[[S], Reply]) -> None:
        def parse(body: bytes) -> Reply:
            data = translated(json_object(body), schema.model_fields)
            return reply(defaults.for_body(validated(schema, data, unknown)))

        @app.post(path)
        async def route(request: Request) -> Response:
            return Exchange(async_engine, generator, partial(parse, await receive_body(request)))

    def computes(path: str, schema: type[B], result: Callable[[B], Json]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            body = await receive_body(request)
            try:
                with within_context(engine.inputs.context):
                    text = await asyncio.to_thread(
                        lambda: as_json(result(validated(schema, json_object(body), unknown)))
                    )
            except Exception as error:
                raise Refusal.of(error) from None
            return Response(text, media_type="application/json")

    def count_message(body: CountBody) -> Json:
        return {"input_tokens": len(generator.prompt(body.conversation()).tokens)}

    def count_response(body: ResponseBody) -> Json:
        prompt = generator.prompt(body.as_conversation(store.conversation(body)))
        return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}

    generates("/v1/chat/completions", ChatBody, lambda body: ChatReply(body, served))
    generates("/v1/completions", CompletionBody, lambda body: TextReply(body, served))
    generates("/v1/responses", ResponseBody, lambda body: ResponseReply(body, served, store))
    generates("/v1/messages", MessageBody, lambda body: MessageReply(body, served))
    computes("/v1/responses/input_tokens", ResponseBody, count_response)
    computes("/v1/messages/count_tokens", CountBody, count_message)
    computes("/tokenize", TokenizeBody, lambda body: tokenize(body, engine, generator))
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
