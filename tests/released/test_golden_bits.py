"""A released model writes the same bits on every instruction set and in every later release."""

import pytest

import leadout
from leadout import Draft
from leadout.kernels import INSTRUCTION_SETS
from tests.released.golden_models import (
    CASES,
    GOLDEN,
    PROMPT,
    RUNS,
    bits_of,
    frozen_seed,
    generate,
    recorded,
)
from tests.support.rig import Scripted, assert_mixed
from tests.support.tiny_models import write_llama


@pytest.mark.parametrize(("name", "key"), [(name, key) for name in CASES for key in CASES[name]])
def test_the_bits_are_the_released_ones(name, key, tmp_path, monkeypatch):
    model, options = CASES[name][key](tmp_path)
    expected, answer = recorded(name)[key], []

    def right_twice(query):
        ahead = answer[len(query.tokens) - query.prompt_length :]
        return Draft([*ahead[: 2 - query.drafted], 0] if query.drafted < 2 else [])

    for instruction_set in INSTRUCTION_SETS:
        monkeypatch.setenv("LEADOUT_ISA", instruction_set)
        llm = leadout.load(model, Scripted(right_twice), threads=1, **options)
        for run in RUNS:
            plain = generate(llm, run, speculate=False)
            assert bits_of(plain) == expected[run], instruction_set
            answer[:] = plain.token_ids
            speculative = generate(llm, run, draft_length=3)
            assert bits_of(speculative) == expected[run], instruction_set
            assert_mixed(speculative)


def test_no_recorded_case_was_dropped():
    assert {path.stem for path in GOLDEN.glob("*.json")} == set(CASES)


SETTINGS = {
    "rejection": {"rule": "rejection"},
    "lenient": {"rule": "rejection", "lenience": 0.5},
    "block": {"rule": "block"},
    "rejection function": {"rule": leadout.rules.rejection},
    "block function": {"rule": leadout.rules.block},
    "penalties": {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    "regex": {"regex": "[a-m ]+", "logit_bias": {70: 2.0}},
    "beams": {"num_beams": 3, "temperature": 0, "length_penalty": 0.5},
}
TOKENS = {
    "rejection": [89, 132, 114, 266, 280, 111, 65, 6, 241, 65, 120, 244, 294, 201],
    "lenient": [89, 132, 114, 266, 280, 242, 94, 111, 132, 282, 246, 198, 178, 12],
    "block": [164, 242, 94, 65, 123, 275, 186, 94, 179, 242, 164, 242, 74, 100],
    "rejection function": [89, 132, 114, 266, 280, 111, 65, 6, 241, 65, 120, 244, 294, 201],
    "block function": [164, 242, 94, 65, 123, 275, 186, 94, 179, 242, 164, 242, 74, 100],
    "penalties": [131, 220, 163, 204, 164, 224, 150, 245, 265, 151, 101, 65, 14, 9],
    "regex": [74, 67, 79, 279, 280, 282, 79, 280, 67, 76, 68, 67, 67, 67],
    "beams": [143, 149, 34, 246, 258, 49, 100, 298, 138, 241, 281, 47, 113, 262],
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target = write_llama(tmp_path_factory.mktemp("target"), seed=frozen_seed())
    draft = write_llama(tmp_path_factory.mktemp("draft"), seed=frozen_seed(), noise=0.2)
    return leadout.load(target, draft, draft_weights="stored", threads=1)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_seed_gives_the_released_text_under_each_setting(pair, name):
    settings = {"max_tokens": 14, "temperature": 1, "seed": 3, "draft_length": 3} | SETTINGS[name]
    assert pair.generate(PROMPT, **settings).token_ids == TOKENS[name]
