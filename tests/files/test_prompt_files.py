import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leadout.errors import LeadoutError
from leadout.files import BadRow, Prompt, prompt_files, read_prompts

TEXTS = ["Hello, café", 'Say "hi"\ntwice']
RECORDS = [{"id": "a", "prompt": TEXTS[0]}, {"id": "b", "prompt": TEXTS[1]}]
CSV = 'id,prompt\na,"Hello, café"\nb,"Say ""hi""\ntwice"\n'
SEMICOLONS = 'id;prompt\na;Hello, café\nb;"Say ""hi""\ntwice"\n'
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "1"},
    {"role": "user", "content": "Two"},
]


@pytest.fixture
def read(tmp_path):
    def read(text, suffix, *, column=None, encoding="utf-8"):
        path = tmp_path / f"prompts{suffix}"
        path.write_bytes(text.encode(encoding))
        return read_prompts(path, column=column)

    return read


def clean(rows):
    expected = [Prompt(0, row["id"], text=row["prompt"], turns=(row["prompt"],)) for row in RECORDS]
    return [replace(row, line=0) for row in rows] == expected


@pytest.mark.parametrize("suffix", [".csv", ".TSV", ".jsonl", ".json", ".txt", ""])
@pytest.mark.parametrize(
    "text",
    [
        CSV,
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "sep=;\n" + SEMICOLONS,
        CSV.replace("\n", "\r\n"),
        CSV.replace("id,prompt", " ID , Prompt "),
        CSV.replace("id,prompt", "Task ID,prompt,"),
        CSV.replace('é"', 'é",').replace('twice"', 'twice",'),
        "\n,\n" + CSV.replace("\nb", "\n\n,\nb") + "\n",
        CSV.replace("\nb", "\nid,prompt\nb"),
        f"```csv\n{CSV}```\n",
        JSON_LINES,
        JSON_LINES.replace("\n", "\n\n\ufeff").replace("prompt", "Prompt"),
        json.dumps(RECORDS),
        json.dumps({"tags": ["x"], "data": RECORDS}, indent=2),
    ],
)
def test_every_form_gives_the_same_prompts_under_any_extension(read, text, suffix):
    assert clean(read(text, suffix))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_spreadsheet_encodings(read, encoding):
    assert clean(read(CSV, ".csv", encoding=encoding))


def test_a_title_is_skipped_with_a_warning_and_lines_still_count(read, caplog):
    rows = read("My prompts,\n\n" + CSV + "c,Last\n", ".csv")
    assert clean(rows[:2])
    assert [row.line for row in rows] == [4, 5, 7]
    assert "above the header on line 3" in caplog.text


def test_text_has_one_prompt_on_each_line(read):
    lines = ["[INST] Hi, you", "", 'Be kind, prompt, and "fair', "one\u2028line"]
    rows = read("\n".join(lines), ".txt")
    assert [(row.line, row.text) for row in rows] == [(1, lines[0]), (3, lines[2]), (4, lines[3])]


def test_commas_in_a_table_of_one_column_are_text(read):
    rows = read('prompt\nHello, you; all\n"Dear Sir,"\nYours,\n', ".csv")
    assert [row.text for row in rows] == ["Hello, you; all", "Dear Sir,", "Yours,"]


def test_a_quotation_may_open_a_prompt_in_a_table_of_one_column(read):
    typed = ['"To be" is by whom?', '"Yes", or "no"', '"Why"?']
    rows = read("\n".join(["prompt", *typed, '"""A"" or\n""B"" wins"', typed[0]]), ".csv")
    assert [row.text for row in rows] == [*typed, '"A" or\n"B" wins', typed[0]]
    assert [row.line for row in rows] == [2, 3, 4, 5, 7]


def test_turns_keep_their_labels(read):
    record = {"question_id": 0, "category": "qa", "turns": ["A", "B"], "reference": [["x"], "y"]}
    expected = Prompt(1, 0, "qa", "A", None, ("A", "B"), (("reference", [["x"], "y"]),))
    assert read(json.dumps(record), ".jsonl") == [expected]


def test_messages_come_from_json_or_from_a_cell(read):
    expected = Prompt(1, messages=tuple(MESSAGES), turns=("One", "Two"))
    assert read(json.dumps({"messages": MESSAGES}), ".json") == [expected]
    cell = json.dumps(MESSAGES).replace('"', '""')
    assert read(f'messages\n"{cell}"', ".csv") == [replace(expected, line=2)]


def test_column_chooses_the_field(read):
    assert read("prompt,My Question\nno,yes", ".csv", column="my_question")[0].text == "yes"
    assert read('{"prompt": "no", "q": "yes"}', ".jsonl", column="q")[0].text == "yes"


def test_a_long_cell_is_read_whole(read):
    assert read("id,prompt\n1," + "x" * 200_000, ".csv")[0].text == "x" * 200_000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"prompt": " "}', "empty"),
        ('{"prompt": 3}', "must be text"),
        ('{"question": "x"}', "found 'question'"),
        ('{"prompt": "x", "prompt": "y"}', "twice"),
        ('{"prompt": "x", "turns": ["y"]}', "choose one"),
        ('{"messages": [{"from": "human"}]}', "message 1 needs"),
        ('{"messages": [{"role": "system", "content": "x"}]}', '"user"'),
        ('{"turns": ["x", ""]}', "turn is empty"),
        ('{"prompt": "\\ud83d"}', "half of"),
        ("3", "string or an object"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_json_line_spoils_only_itself(read, line, cause):
    first, bad, last = read(JSON_LINES.replace("\n", f"\n{line}\n", 1), ".jsonl")
    assert clean([first, last])
    assert bad.line == 2
    assert cause in bad.error


@pytest.mark.parametrize("line", ["c,Hello, you", "c,Hello,", "c", "c,"])
def test_a_bad_table_row_spoils_only_itself(read, line):
    first, bad, last = read(CSV.replace("\nb", f"\n{line}\nb"), ".csv")
    assert clean([first, last])
    assert isinstance(bad, BadRow)
    assert bad.line == 3


@pytest.mark.parametrize(
    ("text", "suffix", "column", "cause"),
    [
        (" \n", ".txt", None, "no prompts"),
        ("id,prompt\n", ".csv", None, "no prompts"),
        ("[]", ".json", None, "no prompts"),
        ('id,prompt\n1,fine\n2,"open\n3,next\n', ".csv", None, "line 3 has a quote"),
        ('id,prompt\n1,"open\n2,"next"\n', ".csv", None, "line 2 has a quote"),
        ('prompt\n"open\n"next" one\n', ".csv", None, "line 2 has a quote"),
        ('id,prompt\n1,"To be" or not\n', ".csv", None, "line 2 has a quote"),
        ("prompt,Prompt\na,b\n", ".csv", None, "two columns named 'prompt'"),
        ("prompt,\nHello, you\n", ".csv", None, "put quotes"),
        ("id,question\n1,Why?\n", ".csv", None, "found 'id', 'question'.*--column"),
        ("id;question\n1;Why?\n", ".txt", None, "found 'id', 'question'"),
        ("Hello, you\nWhy?\n", ".csv", None, "add a header"),
        ("Hello\n", ".txt", "question", "no field named 'question'"),
        ("Title\n" + CSV, ".txt", None, "rename the file"),
        ('{"question": "x"}\n{"question": "y"}', ".jsonl", None, "--column"),
        ('[\n"a",\n"b"\n', ".json", None, "not valid JSON.*line 4"),
        ('// note\n[\n"a",\n"b"\n]\n', ".json", None, "not valid JSON.*line 1"),
        ('{"a": [{"prompt": "x"}], "b": [{"prompt": "y"}]}', ".json", None, "several lists"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(read, text, suffix, column, cause):
    with pytest.raises(LeadoutError, match=f"prompts{suffix}.*{cause}"):
        read(text, suffix, column=column)


def test_too_many_bytes_or_rows_are_refused(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.txt").open("wb") as stream:
        stream.truncate(100_000_000)
    with pytest.raises(LeadoutError, match="67,108,864 bytes"):
        read_prompts(tmp_path / "huge.txt")
    monkeypatch.setattr(prompt_files, "MAX_ROWS", 2)
    with pytest.raises(LeadoutError, match="2 rows"):
        read("a\nb\nc", ".txt")


PIECES = [*',;\t"\n []{}:1é\x1b', "prompt", "turns", '"messages"', '{"prompt":', "sep=", "```"]


@settings(
    derandomize=True, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from([".csv", ".json", ".txt"]))
def test_any_text_gives_rows_or_one_printable_line(read, pieces, suffix):
    try:
        errors = [row.error for row in read("".join(pieces), suffix) if isinstance(row, BadRow)]
    except LeadoutError as error:
        errors = [str(error)]
    assert all(error.isprintable() for error in errors)


def test_fields_that_are_not_used_are_named(read, caplog):
    with caplog.at_level("INFO"):
        read('{"prompt": "a", "Seed": 1, "system": "b", "note": ""}', ".jsonl")
    assert caplog.messages == ["fields not used: seed, system"]


def test_a_row_with_a_stray_cell_keeps_the_names_before_its_prompt(read):
    bad, _ = read("id,prompt,category\n7,a, b,qa\n8,c,qa\n", ".csv")
    assert (type(bad), bad.id, bad.category) == (BadRow, "7", None)
