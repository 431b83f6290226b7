import json
import re

import anthropic
import openai
import pytest

from tests.support.reply_shapes import HELLO, TEXT, whole
from tests.support.tiny_models import write_llama


def test_the_start_names_the_limit_and_the_defaults_that_then_hold(launch, tmp_path):
    folder = write_llama(tmp_path, max_position_embeddings=2**18)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    server = launch("--cache-memory", 1, "--top-p", 0.9, "--no-thinking", model=folder)
    limit = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    for line in (
        rf"model: {re.escape(str(folder))} on cpu \(native, .*B of weights\)",
        rf"context: {limit:,} tokens, whose cache takes 9\d\d\.\d kB; the model allows 262,144",
        "sampling: temperature 1, top_p 0.9; a chat .* gets temperature 0.6, top_k 20, top_p 0.9",
        "thinking: off",
    ):
        assert re.search(line, "".join(server.log)), server.log

    body = {"prompt": [5] * (limit - 3), "max_tokens": 9, "ignore_eos": True}
    reply = whole(server.http.post(TEXT, json=body))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        limit,
        "length",
    )

    request = {"model": "any", "max_tokens": 9, "stream": True}
    request["messages"] = [{"role": "user", "content": "~" * limit}, *HELLO]
    words = rf"maximum context length is {limit} tokens\. .* resulted in \d+ tokens"
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        server.client.chat.completions.create(**request)
    assert raised.value.code == "context_length_exceeded"
    words = rf"prompt is too long: \d+ tokens > {limit - 1} maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        server.anthropic.messages.create(**request)
