import json

import pytest
from fastapi.testclient import TestClient

from leadout.server.app import create_app
from leadout.server.settings import SamplingDefaults, ServerSettings
from leadout.settings import LoadSettings
from tests.support.dictated import Dictated
from tests.support.reply_shapes import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, whole
from tests.support.tiny_models import write_llama
from tests.support.tool_families import QWEN

RECOMMENDED = {"temperature": 0.6, "top_k": 3}
BODIES = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": HELLO},
    MESSAGES: {"messages": HELLO, "max_tokens": 3},
    TEXT: {"prompt": "a"},
}


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """Gives the settings that a request runs with, on a server with --top-p and --max-tokens."""
    folder = write_llama(tmp_path_factory.mktemp("recommends"))
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED | {"min_p": "high"}))
    flags = {"sampling": SamplingDefaults(top_p=0.9), "max_tokens": 2}
    loading = LoadSettings(threads=1)
    app = create_app(ServerSettings(model=str(folder), draft=None, loading=loading, **flags))
    engine, added = app.state.async_engine.engine, []
    add = engine.add
    engine.add = lambda sequence, listener: added.append(sequence) or add(sequence, listener)

    def settings_of(path, **fields):
        response = http.post(path, json=BODIES[path] | fields)
        assert response.status_code == 200, response.text
        return added.pop().sampler.settings

    with TestClient(app, base_url="http://localhost") as http:
        settings_of.http = http
        yield settings_of


def cuts(settings):
    return settings.temperature, settings.top_k, settings.top_p


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_only_a_chat_with_no_sampling_field_gets_the_recommendation(sampled, path):
    assert cuts(sampled(path)) == (0.6, 3, 0.9)
    assert cuts(sampled(path, seed=1, temperature=None)) == (0.6, 3, 0.9)
    assert cuts(sampled(path, temperature=1)) == (1, 0, 0.9)
    assert cuts(sampled(path, top_p=1)) == (1, 0, 1)
    assert cuts(sampled(path, options={"repeat_penalty": 1.1})) == (1, 0, 0.9)


def test_a_raw_prompt_gets_only_the_flags(sampled):
    assert cuts(sampled(TEXT)) == (1, 0, 0.9)


def test_max_tokens_holds_where_a_request_has_no_limit(sampled):
    assert [sampled(path).max_tokens for path in BODIES] == [2, 2, 3, 16]
    assert sampled(CHAT, min_tokens=4).max_tokens == 4


def test_clients_can_see_the_defaults(sampled):
    (card,) = sampled.http.get("/v1/models").json()["data"]
    assert card["default_sampling"] == RECOMMENDED | {"top_p": 0.9}
    assert sampled.http.post(RESPONSES, json=BODIES[RESPONSES]).json()["temperature"] == 0.6


@pytest.mark.parametrize(
    "flags",
    [
        {"thinking": False, "template_kwargs": {"mood": "calm"}},
        {"template_kwargs": {"mood": "calm", "enable_thinking": False}},
    ],
)
def test_a_request_outranks_the_templates_defaults(tmp_path, flags):
    template = "{{ mood }} {{ enable_thinking }} " + QWEN.template
    model = Dictated(QWEN.write_model(tmp_path), template, **flags)

    def start(**fields):
        body = {"messages": HELLO, "max_tokens": 1} | fields
        used = whole(model.http.post(CHAT, json=body))["usage"]["prompt_tokens"]
        if "think" not in fields:
            assert model.http.post("/tokenize", json=body).json()["count"] == used
        return model.prompt.split()[:2]

    with model.http:
        assert start() == ["calm", "False"]
        assert start(chat_template_kwargs={"mood": "glad"}) == ["glad", "False"]
        assert start(chat_template_kwargs={"enable_thinking": None}) == ["calm", "False"]
        assert start(chat_template_kwargs={"enable_thinking": True}) == ["calm", "True"]
        assert start(reasoning_effort="low") == start(think=True) == ["calm", "True"]
