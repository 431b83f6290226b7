import csv
import io

import pytest

from leadout.files import BadRow
from leadout.files.prompt_files import read_prompt_file
from leadout.files.table_export import export_table


@pytest.fixture
def exported(tmp_path):
    """The export of a file whose every prompt is answered with its own text in capitals."""

    def result(row):
        if isinstance(row, BadRow):
            return {"error": "bad"}
        *earlier, last = ({"text": turn.upper(), "finish_reason": "stop"} for turn in row.turns)
        return last | {"earlier_answers": earlier}

    def export(text, name="in.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        source = read_prompt_file(tmp_path / name)
        export_table(tmp_path / "out.csv", source, map(result, source.rows))
        data = (tmp_path / "out.csv").read_bytes()
        assert data.startswith(b"\xef\xbb\xbf")
        return data.decode("utf-8-sig")

    return export


def test_the_table_keeps_its_columns_separator_and_every_row(exported):
    text = (
        'Survey;;\r\nNr;Prompt;Answer\r\n007;"Ein schöner Käse;\nb";-1,5\r\n'
        ";;\r\n2;;x\r\n3;c;y;stray\r\n4;d;\r\n"
    )
    assert exported(text, encoding="cp1252").split("\r\n") == [
        "Survey;;",
        "Nr;Prompt;Answer;;new_answer;finish_reason;error",
        '007;"Ein schöner Käse;\nb";-1,5;;"EIN SCHÖNER KÄSE;\nB";stop;',
        ";;;;;;",
        "2;;x;;;;bad",
        "3;c;y;stray;;;bad",
        "4;d;;;D;stop;",
        "",
    ]


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("prompt\na, b\n", "in.csv", 'prompt,answer,finish_reason,error\n"a, b","A, B",stop,\n'),
        ("sep=;\nprompt\na\n", "in.csv", "sep=;\nprompt;answer;finish_reason;error\na;A;stop;\n"),
        (
            "n\tprompt\n1\ta\n",
            "in.txt",
            "n\tprompt\tanswer\tfinish_reason\terror\n1\ta\tA\tstop\t\n",
        ),
        (
            "\nn,prompt,\n1,a,\n,,\n\n",
            "in.csv",
            "n,prompt,answer,finish_reason,error\n1,a,A,stop,\n",
        ),
        ("a\n", "in.txt", "id,category,prompt,answer,finish_reason,error\n,,a,A,stop,\n"),
        (
            '{"id": 0, "turns": ["a", "b"]}\n{"prompt": "c"}',
            "in.jsonl",
            "id,category,prompt,answer_1,answer_2,finish_reason,error\n"
            '0,,"a\n\nb",A,B,stop,\n,,c,C,,stop,\n',
        ),
    ],
)
def test_every_kind_of_prompt_file_gives_a_table(exported, text, name, expected):
    assert exported(text, name).replace("\r\n", "\n") == expected


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "- ITEM", "@SUM(A1)", " =1", "\t1", "-1+1", "＝1"])
def test_a_formula_stays_text_in_a_name_a_cell_and_an_answer(exported, cell):
    names, row = csv.reader(io.StringIO(exported(f'prompt,"{cell}"\n"{cell}",-2.5\n')))
    assert names[1].startswith("'")
    assert row[:3] == [f"'{cell}", "-2.5", f"'{cell}"]
