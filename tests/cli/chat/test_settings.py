from types import SimpleNamespace

import pytest

from leadout.cli.chat.settings import ChatSettings, describe, recommended

QWEN = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.mark.parametrize(
    ("config", "flags", "thinks", "expected"),
    [
        (QWEN, {}, True, "temperature 0.6, top_k 20, top_p 0.95, seed 1"),
        (QWEN, {"temperature": 0.0}, True, "greedy"),
        (QWEN, {"num_beams": 2}, True, "greedy"),
        (QWEN | {"do_sample": False}, {}, False, "greedy"),
        (QWEN | {"top_k": -1, "top_p": "high"}, {}, False, "temperature 0.6, seed 1"),
        ({"do_sample": True, "top_k": 64}, {}, False, "temperature 1, top_k 64, seed 1"),
        ({}, {}, False, "greedy"),
        ({}, {}, True, "temperature 0.6, top_p 0.95, seed 1"),
    ],
)
def test_flags_outrank_the_recommendation(config, flags, thinks, expected):
    checkpoint = SimpleNamespace(sampling_config=config)
    settings, _ = recommended(ChatSettings(seed=1, **flags), checkpoint, thinks)
    assert describe(settings) == expected
