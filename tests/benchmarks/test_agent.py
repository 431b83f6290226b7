"""A short version of the agent's conversation, through the Messages protocol."""

import itertools

import pytest
from fastapi.testclient import TestClient

from benchmarks.serving.agent import MODELS, TEMPLATE, Agent
from leadout.server.app import create_app
from leadout.server.settings import ServerSettings
from leadout.settings import LoadSettings


@pytest.mark.parametrize("kind", MODELS)
def test_an_agent_has_little_prefilled_again_and_gets_a_cold_runs_answers(kind, tmp_path):
    shape = {"sliding_window": 40} if kind == "Windowed" else {}
    model = MODELS[kind](tmp_path, max_position_embeddings=4096, **shape)
    loading = LoadSettings(threads=1)
    settings = ServerSettings(model=f"{model}", loading=loading, chat_template=TEMPLATE)
    texts = (f"{number}: the rain in the north. " * 4 for number in itertools.count())
    with TestClient(create_app(settings), base_url="http://localhost") as http:
        agent = Agent(http, texts, thought_tokens=8)
        agent.work(tasks=2, calls=5)
        assert (agent.refused, len(agent.reread)) == (0, 12)
        assert agent.length > 2000
        assert max(agent.reread) < 128
        assert agent.differences(every=3) == 0
