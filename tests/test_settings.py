import dataclasses
import math

import numpy as np
import pytest

from leadout import LeadoutError
from leadout.settings import LoadSettings, Settings, from_keywords

BAD_VALUES = {
    "max_tokens": [0, -1, 1.5, True, 2**31],
    "min_tokens": [-1],
    "temperature": [-0.1, math.inf, 10**400],
    "top_k": [-1, 0.5],
    "top_p": [0, 1.1],
    "min_p": [-0.1, 2],
    "seed": [2**64, -(2**63) - 1, 1.0],
    "stop": ["", [""], [1], b"a"],
    "repetition_penalty": [0, -1],
    "logit_bias": [{"1": 1}, {1: math.nan}, {1: math.inf}, {1: "a"}, [1]],
    "logits_processors": [len, [1]],
    "logprobs": [-1, True],
    "num_beams": [0, 33],
    "speculate": [0, "no"],
    "draft_length": [-1, 65],
    "rule": ["best"],
    "lenience": [0, 2],
    "prediction": [[1], b"a"],
    "weights": ["int3"],
    "draft_weights": ["f16"],
    "cache": ["int8"],
    "backend": ["gpu"],
    "threads": [0, 10**6],
    "context": [1, "8"],
}
FIELDS = [(k, item.name) for k in (Settings, LoadSettings) for item in dataclasses.fields(k)]


@pytest.mark.parametrize(("kind", "name"), FIELDS)
def test_a_bad_value_is_refused_by_name_in_one_line(kind, name):
    for value in [*BAD_VALUES.get(name, []), math.nan, object(), np.zeros((9, 9)), 10**5000]:
        with pytest.raises(LeadoutError, match=f"^{name} must be") as error:
            from_keywords(kind, {name: value})
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_tokens": 5, "max_tokens": 4},
        {"length_penalty": 2},
        {"lenience": 0.5, "temperature": 1},
        {"lenience": 0.5, "rule": "rejection"},
        {"lenience": 0.5, "rule": "rejection", "temperature": 1, "speculate": False},
        *({name: 0.5, "num_beams": 2} for name in ("temperature", "top_p", "min_p")),
        *({name: "block", "num_beams": 2} for name in ("stop", "rule", "prediction")),
        {"top_k": 5, "num_beams": 2},
    ],
)
def test_a_setting_that_could_not_act_is_refused(settings):
    with pytest.raises(LeadoutError, match=next(iter(settings))):
        Settings(**settings)


def test_plain_decoding_takes_the_settings_of_a_speculative_run():
    assert not Settings(speculate=False, draft_length=4, rule="block", prediction="a").speculate


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(LeadoutError, match="did you mean max_tokens"):
        from_keywords(Settings, {"max_new_tokens": 5})


def test_none_is_the_default_and_numpy_numbers_are_numbers():
    given = {"top_p": None, "seed": np.uint64(7), "temperature": np.float32(0.5), "stop": "a"}
    assert from_keywords(Settings, given) == Settings(seed=7, temperature=0.5, stop=["a"])
