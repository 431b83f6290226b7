"""Schemas as pydantic and zod write them."""

import enum
import json
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
from pydantic import Field

from leadout.constraints.compiler import ConstraintCompiler
from leadout.constraints.schemas import is_regular, warn_relaxed
from leadout.settings import Settings
from leadout.text import Tokenizer
from tests.support.tiny_tokenizer import write_tokenizer

END = 2
UUID4 = "0b6c6f2e-3c5d-4a7e-9f10-1234567890ab"
Colour = enum.StrEnum("Colour", ["red", "blue"])


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = Tokenizer.from_folder(folder)
    compiler = ConstraintCompiler(tokenizer, tokenizer.size, frozenset({END}))

    def check(schema, value):
        constraint = compiler.compile(Settings(json_schema=schema), 0, False)
        return constraint.allows([*tokenizer.encode(json.dumps(value)), END])

    return check


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(Path), "/tmp/a b", 1),
        (of(bytes), "abc", 1),
        (of(list[pydantic.UUID4]), [UUID4], [UUID4.replace("-4", "-1")]),
        (of(dict[Colour, int]), {"blue": 1}, {"green": 1}),
        (of(dict[pydantic.UUID4, int]), {UUID4: 1}, {"a": 1}),
        (of(dict[Annotated[str, Field(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": of(int)},
            {"a": 1},
            {"a": ""},
        ),
        ({"propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"yx": 1}),
        (of(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), -(2**62), 2**63),
        (of(Annotated[int, Field(ge=0, lt=2**64)]), 2**62 + 1, -1),
        (of(Annotated[float, Field(ge=-1.7e308, le=1.7e308)]), 2.5, "2"),
        ({"properties": {"format": {"const": "path"}}}, {"format": "path"}, {"format": "a"}),
    ],
)
def test_it_is_enforced_without_a_warning(fits, caplog, schema, good, bad):
    warn_relaxed.cache_clear()
    assert (fits(schema, good), fits(schema, bad), caplog.text) == (True, False, "")


@pytest.mark.parametrize(
    ("schema", "good", "bad", "named"),
    [
        (of(set[int]), [1, 2], ["a"], "uniqueItems"),
        ({"type": "string", "format": "emoji"}, "a", 1, "emoji"),
        ({"type": "string", "pattern": "^(?!a).$", "maxLength": 1}, "b", "bb", "look-around"),
        ({"oneOf": [of(int), of(float)]}, 1.5, "a", "oneOf"),
    ],
)
def test_what_no_grammar_can_express_is_named_once_and_the_rest_holds(
    fits, caplog, schema, good, bad, named
):
    warn_relaxed.cache_clear()
    assert (fits(schema, good), fits(schema, bad)) == (True, False)
    assert [named in message for message in caplog.messages] == [True]


def test_an_escaped_character_is_no_look_around():
    assert all(map(is_regular, [r"\(?=a", r"\\b", "(?:a)(?P<n>b)"]))
    assert not any(map(is_regular, [r"\\(?=a)", r"(a)\1", r"\\\b", "(?<!a)b"]))
