import json
from pathlib import Path

import pytest

import leadout
from leadout.cli.chat.slash_commands import COMMANDS

VERSION_1 = Path(__file__).with_name("chat-version-1.json")


@pytest.fixture
def chat(command, tiny_flags, tmp_path, monkeypatch):
    """Pipes lines into a chat, and gives the outcome and each answer's tokens."""
    monkeypatch.chdir(tmp_path)

    def run(*lines, flags=("--max-tokens", 8)):
        outcome = command("chat", *tiny_flags, "--json", *flags, stdin="\n".join(lines).encode())
        return outcome, [json.loads(line)["token_ids"] for line in outcome.out.splitlines()]

    return run


def test_help_lists_every_command_as_the_manual_does(chat):
    outcome, answers = chat("/help")
    manual = (Path(__file__).parents[3] / "docs/chat.md").read_text()
    assert (outcome.status, answers) == (0, [])
    assert all(f"\n{name} " in outcome.err and f"`{name}" in manual for name in COMMANDS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/hlep", "did you mean /help?"),
        ("/sytem Be brief.", "did you mean /system?"),
        ("/frob", "/help lists them"),
        ("/undo twice", "takes nothing"),
        ("/undo", "no turn"),
        ("/retry", "no message"),
        ("/set temperature", "a name and a value"),
        ("/set temperature hot", "temperature must be a number"),
        ("/set temperature nan", "temperature must be a number"),
        ("/set warmth 1", "use temperature"),
        ("/save", "needs a file"),
        ("/save absent/chat.json", "create its folder"),
        ("/save .", "folder"),
        ("/load -", "needs a file"),
        ("/load absent.json", "absent.json"),
    ],
)
def test_a_bad_command_is_one_line_and_is_not_sent(chat, line, cause):
    assert cause in chat(line)[0].refusal()


def test_a_message_may_start_with_a_slash(chat):
    lines = "/etc/hosts?", "/tmp is full", " /help", "// comment", "/no_think hi", '"""\n/undo\n"""'
    outcome, answers = chat(*lines)
    assert (outcome.status, len(answers)) == (0, len(lines))


def test_undo_and_retry_replace_the_last_turn(chat):
    _, (_, two, again, other) = chat("one", "two", "/retry", "/undo", "three")
    assert again == two
    assert other == chat("one", "three")[1][1]


def test_retry_samples_with_the_next_seed(chat):
    _, (first, again) = chat("/set temperature=1", "/set seed 7", "one", "/retry")
    flags = "--max-tokens", 8, "--temperature", 1, "--seed"
    assert first != again
    assert [[first], [again]] == [chat("one", flags=(*flags, seed))[1] for seed in (7, 8)]


def test_the_system_message_can_be_set_and_removed(chat):
    _, (under, without) = chat('/system "Be brief."', "one", "/clear", "/system none", "one")
    assert [under] == chat("one", flags=("--max-tokens", 8, "--system", "Be brief."))[1]
    assert [without] == chat("one")[1] != [under]


def test_a_loaded_conversation_goes_on_as_it_would_have(chat):
    setup = "/system Be brief.", "/set temperature 1", "/set seed 3"
    _, (_, expected) = chat(*setup, "café", "/save 'my chat.json'", "two")
    assert chat("other", "/load my chat.json", "two")[1][1] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(chat, tiny_target, encoding):
    text = VERSION_1.read_text("utf-8")
    Path("old.json").write_text(text, encoding, newline="\r\n")
    outcome, (answer,) = chat("/load old.json", "two", flags=("--top-k", 9))
    messages = [*json.loads(text)["messages"], {"role": "user", "content": "two"}]
    settings = {"temperature": 0.7, "top_k": 9, "max_tokens": 12, "seed": 5}
    assert answer == leadout.load(tiny_target, threads=1).chat(messages, **settings).token_ids
    assert "held with HuggingFaceTB/SmolLM2-135M-Instruct" in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "upgrade leadout"),
        ("leadout-chat", "leadout-bench", "not a saved conversation"),
        ('"assistant"', '"user"', "message 3 must have the role"),
        ('"Be brief."', "7", "message 1 needs"),
        ('"top_k": 20', '"top_k": -1', "top_k must be"),
        ('"top_k"', '"rule"', "no setting of a chat"),
        ("]", "", "not valid JSON"),
    ],
)
def test_a_bad_file_costs_no_history(chat, old, new, cause):
    Path("bad.json").write_text(VERSION_1.read_text("utf-8").replace(old, new), "utf-8")
    outcome, answers = chat("one", "/load bad.json", "two")
    assert "leadout: bad.json" in outcome.err
    assert cause in outcome.err
    assert answers == chat("one", "two")[1]


def test_save_does_not_replace_another_kind_of_file(chat):
    (notes := Path("notes.txt")).write_text("mine")
    assert "left as it is" in chat("/save notes.txt")[0].refusal()
    assert notes.read_text() == "mine"
