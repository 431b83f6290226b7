"""Renders an answer for the page while it streams. It keeps no state between calls."""

import asyncio
from typing import Annotated

from fastapi import Request, Response
from pydantic import BaseModel, Field

from leadout.engine.marks import Kind
from leadout.server.bodies import UnknownFields, json_object, receive_body, validated
from leadout.server.exchange import as_json
from leadout.server.refusals import Refusal
from leadout.text.markdown.elements import as_markdown, split_pieces, text_of
from leadout.text.markdown.parser import finished_blocks

PATH = "/page/markdown"
MAX_CHARACTERS = 200_000  # the page shows a longer answer as plain text


class _Body(BaseModel):
    pieces: Annotated[list[tuple[Kind, str]], Field(max_length=MAX_CHARACTERS)]


async def render(request: Request) -> Response:
    """Returns the elements of the `finished` blocks and of the `unfinished` one, and the unfinished
    block's pieces as `rest`. The page's next call sends only `rest` and the new pieces."""
    body = await receive_body(request)
    return Response(await asyncio.to_thread(_rendered, body), media_type="application/json")


def _rendered(body: bytes) -> str:
    pieces = validated(_Body, json_object(body), UnknownFields(strict=False)).pieces
    if len(text := text_of(pieces)) > MAX_CHARACTERS:
        raise Refusal(f"the text is over {MAX_CHARACTERS:,} characters; shorten it", status=413)
    *groups, rest = split_pieces(pieces, finished_blocks(text))
    finished = [node for group in groups for node in as_markdown(group)]
    return as_json({"finished": finished, "unfinished": as_markdown(rest), "rest": rest})
