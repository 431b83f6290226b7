import json

import pytest

from leadout.constraints import validation
from leadout.constraints.validation import check_answer
from leadout.errors import SchemaError
from tests.support.rig import Rig, forcing

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "named"),
    [
        ({"properties": {"a": UNIQUE}}, {"a": [1, 2]}, {"a": [1, 1]}, r"uniqueItems at \$\.a"),
        ({"anyOf": [UNIQUE, {"type": "null"}]}, None, [1, 1], "uniqueItems"),
        ({"$defs": {"u": UNIQUE}, "$ref": "#/$defs/u"}, [1], [1, 1], "uniqueItems"),
        ({"not": {"const": 1}}, 2, 1, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1, "oneOf"),
        (
            {"if": {"minimum": 5}, "then": {"multipleOf": 0.01}},
            5.07,
            5.071,
            "multipleOf under then",
        ),
        ({"contains": {"const": 1}}, [2, 1], [2], "contains"),
        ({"dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "dependentRequired"),
        ({"pattern": r"^(?!a)\p{L}$"}, "é", "a", "pattern"),
        ({"format": "date"}, "2024-02-29", "2023-02-29", "format"),
        ({"unevaluatedProperties": False}, {}, {"a": 1}, "unevaluatedProperties"),
    ],
)
def test_the_broken_keyword_is_named(schema, good, bad, named):
    check_answer(schema, json.dumps(good))
    with pytest.raises(SchemaError, match=f"breaks its schema's {named}"):
        check_answer(json.dumps(schema), json.dumps(bad))


def test_an_answer_that_cannot_be_checked_does_not_pass():
    with pytest.raises(SchemaError, match="cannot be checked"):
        check_answer({"not": {"$ref": "#/absent"}}, "1")


def test_a_schema_that_the_grammar_enforces_starts_no_process(monkeypatch):
    monkeypatch.setattr(validation, "_validator", None)
    check_answer({"properties": {"not": {"type": "string", "pattern": "^a"}}}, '{"not": "a"}')


def test_only_an_answer_that_ends_by_itself_is_checked(tiny_llama):
    llm = Rig(tiny_llama)

    def write(text, **settings):
        dictated = [forcing([*llm.encode(text), 2], 1)]
        return llm.generate([5], json_schema=UNIQUE, logits_processors=dictated, **settings).text

    assert write("[1, 2]") == "[1, 2]"
    assert write("[1, 1]", max_tokens=5) == "[1, 1"
    with pytest.raises(SchemaError, match="uniqueItems"):
        write("[1, 1]")
