"""The mask is a pure function of the tokens, and bad constraints are refused at once."""

import json
import random
import re

import numpy as np
import pytest

from leadout import LeadoutError, sandbox
from leadout.constraints.compiler import ConstraintCompiler
from leadout.constraints.syntax import literal
from leadout.settings import Settings
from leadout.text import Tokenizer
from leadout.text.markers import marker_tokens
from tests.support.text_samples import SMOLLM, hub_folder, trained_sentencepiece
from tests.support.tiny_tokenizer import write_tokenizer

END = 2
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "tags": {"items": {"enum": ["né", 7]}}},
    "required": ["name"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_folder(hub_folder(SMOLLM))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return ConstraintCompiler(tokenizer, tokenizer.size, frozenset({END}))


def compiled(compiler, drops_space=False, **settings):
    return compiler.compile(Settings(**settings), 0, drops_space)


def allowed(constraint, tokens, size):
    logits = np.zeros(size, np.float32)
    constraint(tokens, logits)
    return np.flatnonzero(logits == 0).tolist()


def accepts(constraint, tokenizer, text):
    return constraint.allows([*tokenizer.encode(text, special_tokens=False), END])


@pytest.mark.parametrize(
    "settings",
    [
        {"json_schema": PERSON},
        {"regex": r"(a{1,3}b|é+)* the end\.( \d{2})?"},
        {"grammar": f'start: (/[a-c ]*/ <[1]> "\\n" %json {json.dumps(PERSON)} <|endoftext|>)+'},
        {"grammar": 'start: (head "=" /[0-9]{2}/)+\nhead[lazy]: /[a-c]*<f/'},
    ],
)
def test_the_order_of_questions_does_not_matter(compiler, tokenizer, settings):
    chance, paths, size = random.Random(0), [[]], tokenizer.size
    wandering = compiled(compiler, **settings)
    for _ in range(80):
        path = chance.choice(paths[-4:] if chance.random() < 0.8 else paths)
        assert not wandering.allows([*path, 5])  # a marker that no grammar here names
        forced, tokens = wandering.forced(path), allowed(wandering, path, size)
        assert forced == compiled(compiler, **settings).forced(path)
        assert tokens == allowed(compiled(compiler, **settings), path, size)
        assert not forced or tokens == forced[:1]
        # Low ids are markers and punctuation, which move the grammar on.
        token = chance.choice(tokens[: chance.choice([3, size])])
        if token != END:
            paths.append([*path, token])
    assert max(map(len, paths)) >= 10


def test_nothing_follows_a_forbidden_token(compiler, tokenizer):
    constraint = compiled(compiler, regex="[0-9]+")
    one, letter = tokenizer.encode("1"), tokenizer.encode("x")
    assert allowed(constraint, one + letter, tokenizer.size) == []
    assert allowed(constraint, [*one, END], tokenizer.size) == []
    assert len(allowed(constraint, one, tokenizer.size)) == 11  # \d would be ASCII too
    assert len(allowed(compiled(compiler, regex=r"\d"), [], tokenizer.size)) == 10


@pytest.mark.parametrize("name", ["json_schema", "grammar"])
def test_json_has_one_layout_unless_the_schema_asks(compiler, tokenizer, name):
    def constraint(schema):
        text = json.dumps(schema, indent=1)
        return compiled(compiler, **{name: f"start: %json {text}" if name == "grammar" else text})

    value = {"name": "A", "tags": [7, 7]}
    assert accepts(constraint(PERSON), tokenizer, json.dumps(value))
    assert not accepts(constraint(PERSON), tokenizer, json.dumps(value, indent=2))
    flexible = constraint(PERSON | {"x-guidance": {"whitespace_flexible": True}})
    assert accepts(flexible, tokenizer, json.dumps(value, indent=2))


def test_a_grammars_strings_and_comments_are_left_alone(compiler, tokenizer):
    grammar = 'start: "%json {}" / stop=/ " temperature=1"  // max_tokens=3 %json {'
    assert accepts(compiled(compiler, grammar=grammar), tokenizer, "%json {} stop= temperature=1")


def test_gbnf_is_read(compiler, tokenizer):
    constraint = compiled(compiler, grammar='root ::= item (", " item)*\nitem ::= [a-z]+')
    assert accepts(constraint, tokenizer, "red, green")
    assert not accepts(constraint, tokenizer, "red,green")


def test_a_marker_that_prints_is_matched_only_by_name(tmp_path):
    write_tokenizer(tmp_path)
    config = {"added_tokens_decoder": {"300": {"content": "<tool_call>", "special": False}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.from_folder(tmp_path)
    compiler = ConstraintCompiler(tokenizer, 320, frozenset({END}))
    assert literal(marker_tokens(tokenizer.vocabulary), "<tool_call>") == "<[300]>"
    assert (
        literal(marker_tokens(tokenizer.vocabulary), "a<tool_call></tool_call>")
        == '"a" <[300]> "</tool_call>"'
    )
    assert allowed(compiled(compiler, grammar="start: <tool_call>"), [], 320) == [300]
    assert max(allowed(compiled(compiler, regex=".*"), [], 320)) < 300
    spelled = compiled(compiler, regex="<tool_call>").forced([])
    assert len(spelled) > 1
    assert tokenizer.decode(spelled) == "<tool_call>"


@pytest.mark.parametrize("regex", ["the (cat|rain)é", " the cat", " ?[a-z]{3}"])
def test_sentencepieces_first_space_is_not_part_of_the_text(regex):
    tokenizer = Tokenizer.from_gguf(trained_sentencepiece()[1], "model.gguf")
    compiler = ConstraintCompiler(tokenizer, tokenizer.size, frozenset({END}))
    constraint, chance, spaced = compiled(compiler, True, regex=regex), random.Random(0), 0
    for _ in range(30):
        tokens = []
        while END not in tokens:
            tokens.append(chance.choice(allowed(constraint, tokens, tokenizer.size)))
        assert re.fullmatch(regex, tokenizer.decode(tokens))
        spaced += tokenizer.token_text(tokens[0]).startswith(" ")
    assert spaced


def test_what_a_tokenizer_cannot_spell_is_refused():
    tokenizer = Tokenizer.from_folder(hub_folder("google-t5/t5-small"))
    compiler = ConstraintCompiler(tokenizer, 32128, frozenset({1}))
    assert tokenizer.encode("yes")[0] in allowed(
        compiled(compiler, True, regex="yes|no"), [], 32128
    )
    with pytest.raises(LeadoutError, match="cannot spell what json_schema needs"):
        compiled(compiler, True, json_schema=PERSON)


def doubling(times):
    schema = {}
    for _ in range(times):
        schema = {"anyOf": [schema, schema]}
    return schema


CHAIN = "start: r0\n" + "".join(f'r{n}: r{n + 1} "a"\n' for n in range(15000)) + 'r15000: "b"'


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("json_schema", "{'type': 'string'}", "not valid JSON.*line 1 column 2"),
        ("json_schema", "[" * 100_000, "not valid JSON"),
        ("json_schema", "[]", "must be an object"),
        ("json_schema", {"name": "person", "schema": PERSON}, 'under "schema"'),
        ("json_schema", {"enum": [{1, 2}]}, "holds a set"),
        ("json_schema", {"maximum": float("nan")}, "plain JSON"),
        ("json_schema", {"const": "\ud800"}, "lone surrogate"),
        ("json_schema", doubling(50), "over the limit"),
        ("json_schema", '{"items": ' * 200 + "{}" + "}" * 200, "levels deep"),
        ("json_schema", {"type": "text"}, "Invalid type: text"),
        ("grammar", 'start: %json {"uniqueItems": true}', "uniqueItems"),
        ("json_schema", {"uniqueItems": True, "x-guidance": {"lenient": False}}, "uniqueItems"),
        ("json_schema", {"$ref": "other.json"}, "another document"),
        ("json_schema", {"$ref": "#"}, "nothing can satisfy"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)b", "look-ahead"),
        ("regex", "a{100000}", "leave no choice"),
        ("grammar", 'start: %json {\n"type": "null"\n} a\na: b', 'line 4.*"b"'),
        ("grammar", "start: <tool_call>", "unknown special token"),
        ("grammar", "root ::= item", "GBNF.*'item' not found"),
        ("grammar", 'start: a\na[stop="x"]: /.*/', "cannot take stop="),
        ("grammar", "start: a\na[temperature=2]: /.*/", "cannot take temperature="),
        ("grammar", CHAIN, "too large or too deeply nested"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_constraint_gets_one_line(compiler, name, value, cause):
    with pytest.raises(LeadoutError, match=f"^{name}.*{cause}") as error:
        compiled(compiler, **{name: value})
    assert str(error.value).isprintable()
    assert len(str(error.value)) < 400


def test_a_schema_that_compiles_for_too_long_is_refused(compiler, monkeypatch):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 0.2)
    with pytest.raises(LeadoutError, match="too large"):
        compiled(compiler, json_schema={"properties": {f"p{n}": {} for n in range(20_000)}})
