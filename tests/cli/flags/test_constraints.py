import json
import re

import jsonschema
import pytest

SCHEMA = {"type": "array", "items": {"enum": ["thé", 3]}, "minItems": 2, "maxItems": 4}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_a_file_or_the_text(command, tiny_flags, tmp_path, encoding):
    text = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
    (tmp_path / "schema").write_text(text, encoding, newline="\r\n")
    out = command("run", "hi", *tiny_flags, "--json-schema", "schema").out
    jsonschema.validate(json.loads(out), SCHEMA)
    assert command("run", "hi", *tiny_flags, "--json-schema", text).out == out


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--regex", "-?[0-9]{3}"),
        ("--grammar", 'start: "-"? /[0-9]{3}/'),
        ("--grammar", 'root ::= "-"? [0-9]{3}'),
    ],
)
def test_a_regex_or_grammar_is_a_file_or_the_text(command, tiny_flags, tmp_path, flag, text):
    (tmp_path / "rule.txt").write_text(f"{text}\n", newline="\r\n")
    out = command("chat", *tiny_flags, flag, text, stdin=b"hi\n").out
    assert re.fullmatch(r"-?\d{3}\n", out)
    assert command("chat", *tiny_flags, flag, "rule.txt", stdin=b"hi\n").out == out


@pytest.mark.parametrize("saved", [" a \n  \n", "\t\n a ", "```regex\n a \n```\n"])
def test_a_fence_and_blank_lines_are_no_part_of_a_regex(command, tiny_flags, tmp_path, saved):
    (tmp_path / "rule.txt").write_text(saved)
    assert command("run", "hi", *tiny_flags, "--regex", "rule.txt").out == " a "


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--json-schema", "lost.json"], "--json-schema: cannot read lost.json"),
        (["--regex", "lost.txt"], "--regex: cannot read lost.txt"),
        (["--grammar", "lost.lark"], "--grammar: cannot read lost.lark"),
        (["--json-schema", "cut.json"], "cut.json: json_schema is not valid JSON"),
        (["--regex", "empty"], "empty is empty"),
        (["--regex", "a", "--json-schema", "{}"], "set only one"),
    ],
)
def test_a_bad_one_is_refused_before_the_model_is_loaded(command, tmp_path, flags, cause):
    (tmp_path / "cut.json").write_text('{"type": ')
    (tmp_path / "empty").write_text("\n")
    assert cause in command("run", "hi", "--model", "./no-model", *flags).refusal()
