"""Checks replies against the openai package's types, and against OpenAI's own schemas too when
LEADOUT_TEST_DATA names a folder that holds them as openai_schemas.json."""

import json
import os
from functools import cache
from pathlib import Path

import jsonschema
import pydantic
import pytest
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PING = 'event: ping\ndata: {"type":"ping"}\n\n'
HELLO = [{"role": "user", "content": "the rain in the north, the rain in the south"}]
SHAPES = {
    "chat.completion": (ChatCompletion, "CreateChatCompletionResponse"),
    "chat.completion.chunk": (ChatCompletionChunk, "CreateChatCompletionStreamResponse"),
    "text_completion": (Completion, "CreateCompletionResponse"),
    "model": (Model, "Model"),
}


@cache
def components():
    if not (folder := os.environ.get("LEADOUT_TEST_DATA")):
        return None
    text = (Path(folder) / "openai_schemas.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=_with_nullable)["components"]


def request_fields(name):
    """The fields of one of OpenAI's request schemas."""
    if not components():
        pytest.skip("LEADOUT_TEST_DATA is not set")

    def fields(schema):
        if "$ref" in schema:
            return request_fields(schema["$ref"].split("/")[-1])
        return set(schema.get("properties", ())).union(*map(fields, schema.get("allOf", ())))

    return fields(components()["schemas"][name])


def _with_nullable(schema):
    """OpenAPI 3.0's word, in JSON Schema's terms."""
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


def _against_schema(data, name):
    if components():
        schema = {"$ref": f"#/components/schemas/{name}", "components": components()}
        jsonschema.Draft202012Validator(schema).validate(data)


def valid(data):
    kind, name = SHAPES[data["object"]]
    kind.model_validate(data, strict=True)
    _against_schema(data, name)
    return data


def whole(response):
    assert response.status_code == 200, response.text
    return valid(response.json())


def _without_comments(text):
    return text.replace(": keep-alive\n\n", "").replace(PING, "")


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done, end = _without_comments(response.text).split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def chunks(response):
    for chunk in (found := events(response)):
        if chunk["object"] == "text_completion":
            # OpenAI has one schema for both, which lacks the nulls that its streams send.
            ended = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in chunk["choices"]]
            chunk = {k: v for k, v in chunk.items() if v is not None} | {"choices": ended}
        valid(chunk)
    return found


def named_events(response, kind):
    """Of a stream of Responses or Messages, each checked against the client's type `kind`."""
    assert response.status_code == 200, response.text
    found = []
    for text in _without_comments(response.text).split("\n\n")[:-1]:
        name, data = text.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
        _adapter(kind).validate_python(found[-1])
    return found


_adapter = cache(pydantic.TypeAdapter)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    _against_schema(response.json(), "ErrorResponse")
    return ErrorObject.model_validate(response.json()["error"], strict=True)
