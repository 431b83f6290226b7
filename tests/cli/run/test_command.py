import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest

import leadout
from leadout.settings import LoadSettings, Settings
from tests.support.tiny_models import write_llama

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm(tiny_target):
    return leadout.load(tiny_target, None, threads=1)


@pytest.fixture
def run(command, tiny_flags):
    return lambda *flags, **stdin: command("run", *tiny_flags, "--max-tokens", 24, *flags, **stdin)


def forcing(llm, character):
    (token,) = llm.encode(character)
    return ["--logit-bias", f"{token}=100"]


def test_argument_file_and_stdin_give_the_librarys_text(run, llm, tmp_path):
    (tmp_path / "prompt").write_text("hello\r\n", encoding="utf-16")
    outcomes = run("hello"), run("--file", tmp_path / "prompt"), run(stdin=b"hello\n")
    assert {outcome.out for outcome in outcomes} == {llm.chat(HELLO, max_tokens=24).text}


def test_a_files_text_goes_before_the_argument(run, llm, tmp_path):
    (tmp_path / "notes").write_text("some notes\n")
    both = llm.chat([{"role": "user", "content": "some notes\n\nSum up"}], max_tokens=24)
    assert run("Sum up", "--file", tmp_path / "notes").out == both.text
    assert run("Sum up", "--file", "-", stdin=b"some notes\n").out == both.text
    raw = run("Sum up", "--raw", "--file", tmp_path / "notes")
    assert raw.out == llm.generate("some notes\nSum up", max_tokens=24).text


@pytest.mark.parametrize("piped", [b"some notes\n", b""])
def test_unused_input_gets_a_note_and_is_neither_read_nor_waited_for(spawn, tiny_flags, llm, piped):
    reader, writer = os.pipe()
    os.write(writer, piped)
    out, err = spawn("run", "hello", *tiny_flags, "--max-tokens", 8, stdin=reader).communicate()
    os.close(writer)
    with os.fdopen(reader, "rb") as left:
        assert left.read() == piped
    assert out.decode() == llm.chat(HELLO, max_tokens=8).text
    assert err.count(b"add --file -") == bool(piped)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (["run", "llama3.2", "hi there"], 'leadout run --model ollama:llama3.2 "PROMPT"'),
        (["run", "mistral", "hi there"], 'leadout run --model ollama:mistral "PROMPT"'),
        (["run", "Qwen/Qwen3-4B", "hi", "there"], "leadout run --model Qwen/Qwen3-4B"),
        (["run", "why", "is", "it"], "put quotes around"),
        (["chat", "./model.gguf"], "leadout chat --model ./model.gguf"),
        (["serve", "qwen3:4b"], "leadout serve --model ollama:qwen3:4b"),
        (["pull", "qwen3"], "leadout models pull NAME"),
    ],
)
def test_ollamas_spellings_get_ours(command, line, advice):
    assert advice in command(*line).refusal()


def test_a_models_name_as_the_only_argument_gets_a_note(command, tiny_target, monkeypatch):
    monkeypatch.setattr("leadout.cli.run.command.DEFAULT_MODEL", str(tiny_target))
    flags = "--model", tiny_target, "--threads", 1, "--max-tokens", 1
    assert "write --model ollama:llama3.2" in command("run", "llama3.2", *flags).err
    assert "--model" not in command("run", "hello", *flags).err


def test_an_image_is_refused_by_name(command, tmp_path):
    (image := tmp_path / "photo").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "a"}}]
    row = json.dumps({"messages": [{"role": "user", "content": parts}]}).encode()
    for outcome in command("run", "What?", "--file", image), command("batch", "-", stdin=row):
        assert re.search("an image.*reads only text", outcome.refusal())


def test_a_long_prefill_shows_the_time_left(terminal, tmp_path):
    model = write_llama(tmp_path / "model", max_position_embeddings=2048)
    shown = terminal("run", "7 " * 500, "--model", model, "--threads", 1, "--max-tokens", 1)
    shown.until("reading the prompt")
    assert re.search(r"[\d,]+ of 1,0\d\d tokens, \d+$", shown.until(" s left"))


def test_json_holds_the_completion_for_the_given_settings(run, llm):
    flags = "--temperature 0.9 --top-p 0.9 --seed -3 --logit-bias 7=2 --logit-bias 9=-inf"
    answer = json.loads(run("hello", "--raw", "--json", "--logprobs", 2, *flags.split()).out)
    expected = llm.generate(
        "hello", max_tokens=24, temperature=0.9, top_p=0.9, seed=-3, logit_bias={7: 2, 9: -1e30}
    )
    names = {item.name for item in fields(leadout.Completion)}
    assert answer.keys() == names - {"receipt"} | {"model_digest"}
    assert answer["token_ids"] == expected.token_ids
    assert len(answer["logprobs"][0]["top"]) == 2
    assert answer["stats"]["prompt_tokens"] == expected.stats.prompt_tokens


def test_template_flags_reach_the_template(run, llm, tmp_path):
    (tmp_path / "t").write_text("{{ messages[0].content }}|{{ tools[0].name }}|{{ mood }}")
    (tmp_path / "tools").write_text('```json\n[{"name": "add"}]\n```\n')
    flags = ["--chat-template", tmp_path / "t", "--tools", tmp_path / "tools"]
    outcome = run("hello", "--system", "be", "--template-kwargs", '{"mood": "calm"}', *flags)
    assert outcome.out == llm.generate("be|add|calm", max_tokens=24).text


def test_closing_line_gives_the_figures_and_a_seed_that_repeats_the_text(run, tiny_draft):
    first = run("hello", "--temperature", 1, "--draft", tiny_draft, "--draft-length", 2)
    for words in (f"draft: {tiny_draft}", "tokens/s", "accepted", "per target pass", "start-up"):
        assert words in first.err
    seed = re.search(r"seed (\d+)", first.err)[1]
    assert run("hello", "--temperature", 1, "--seed", seed, "--no-speculate").out == first.out


def test_lenience_is_marked_lossy(run):
    outcome = run("hello", "--json", "--rule", "rejection", "--temperature", 1, "--lenience", 0.5)
    assert json.loads(outcome.out)["lossy"] is True
    assert outcome.err.splitlines()[-1].startswith("LOSSY")


def test_a_model_without_a_template_takes_the_prompt_raw(command, llm, tmp_path):
    (write_llama(tmp_path) / "tokenizer_config.json").write_text("{}")
    flags = ["--model", tmp_path, "--threads", 1, "--max-tokens", 8]
    outcome = command("run", "hello", *flags)
    assert outcome.out == llm.generate("hello", max_tokens=8).text
    assert "takes the prompt raw" in outcome.err
    assert "--system" in command("run", "hello", "--system", "be", *flags).refusal()
    assert "no chat template" in command("chat", *flags).refusal()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "empty"),
        (["hi", "--bogus"], "--bogus"),
        (["hi", "--max-tokens", "many"], "many"),
        (["hi", "--max-tokens", "inf"], "inf"),
        (["hi", "--max-tokens", "1e999"], "1e999"),
        (["hi", "there"], "quotes"),
        (["hi", "--top-p", "2"], "top_p"),
        (["hi", "--weights", "int3"], "int8"),
        (["hi", "--logit-bias", "7"], "ID=VALUE"),
        (["hi", "--logprobs", "1"], "--json"),
        (["hi", "--prompt-logprobs", "0"], "--json"),
        (["hi", "--json", "--show-drafts"], "choose one"),
        (["hi", "--raw", "--system", "be"], "--raw"),
        (["hi", "--file", "-"], "standard input is empty"),
        (["hi", "--prediction", "a", "--prediction-file", "b"], "not both"),
        (["hi", "--template-kwargs", "[1]"], "JSON object"),
        (["hi", "--template-kwargs", "{"], "not valid JSON"),
        (["hi", "--rule", "math:pi"], "not a function"),
        (["hi", "--draft", "math:pi"], "not a drafter"),
        (["hi", "--draft", "absent.py:Mine"], "absent.py"),
        (["caf\udce9"], "UTF-8"),
        (["--file", "[red]\x1b[2J"], "[red]\\x1b[2J"),
    ],
)
def test_bad_input_is_one_line_before_the_model_is_looked_for(command, flags, cause):
    assert cause in command("run", *flags, "--model", "./absent").refusal()


def test_an_unknown_command_is_one_line(command):
    assert "frob" in command("frob").refusal()


def test_every_setting_has_a_flag_that_the_manual_lists(command):
    shown = command("run", "--help").out
    manual = (Path(__file__).parents[3] / "docs/command.md").read_text()
    for item in (*fields(Settings), *fields(LoadSettings)):
        name = item.name.replace("_", "-")
        assert (f"--{name}" in shown) == (name != "logits-processors")
        assert name in manual or name == "logits-processors"


def test_control_characters_are_verbatim_in_a_pipe_and_inert_on_a_terminal(
    run, spawn, tiny_flags, llm
):
    assert run("hello", *forcing(llm, "\x1b")).out == "\x1b" * 24
    screen, terminal = pty.openpty()
    child = spawn(
        "run",
        "hi",
        *tiny_flags,
        "--max-tokens=3",
        "--plain",
        *forcing(llm, "\x1b"),
        stdout=terminal,
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while data := os.read(screen, 100):
            shown += data
    os.close(screen)
    assert (child.wait(), shown) == (0, b"\\x1b" * 3 + b"\r\n")


def test_an_ascii_locale_changes_nothing_in_a_pipe(spawn, tiny_flags, llm):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    child = spawn("run", "café", "--raw", *tiny_flags, "--max-tokens", 24, env=ascii_only)
    expected = llm.generate("café", max_tokens=24).text
    assert not expected.isascii()
    assert child.communicate()[0] == expected.encode()


def test_a_closed_pipe_ends_quietly(spawn, tiny_flags):
    reader, writer = os.pipe()
    os.close(reader)
    child = spawn("run", "hello", *tiny_flags, stdout=writer)
    os.close(writer)
    assert child.communicate()[1] == b"draft: token recycling and lookup\n"
    assert child.returncode == 141


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line(spawn, tiny_flags):
    with Path("/dev/full").open("wb") as full:
        child = spawn("run", "hello", *tiny_flags, stdout=full)
    _, line = child.communicate()[1].splitlines()
    assert b"No space left" in line
    assert child.returncode == 1


def test_ctrl_c_is_one_line(spawn, tiny_flags, stalling_draft):
    child = spawn("run", "hello", *tiny_flags, *stalling_draft(2), stdout=subprocess.DEVNULL)
    assert b"stalled\n" in iter(child.stderr.readline, b"")
    child.send_signal(signal.SIGINT)
    assert (child.stderr.read().strip(), child.wait()) == (b"leadout: interrupted", 130)


def test_a_trained_table_drafts(command, run, llm, tiny_target, tmp_path):
    letters = [flag for letter in "abcdefgh" for flag in forcing(llm, letter)]
    text, table = run("hello", *letters).out, tmp_path / "table"
    flags = ["--model", tiny_target, "--text", "-", "--out", table, "--order", 3]
    assert command("train", "ngram", *flags, stdin=text.encode()).status == 0
    drafted = run("hello", *letters, "--json", "--draft", table, "--draft-length", 2)
    answer = json.loads(drafted.out)
    assert answer["text"] == text
    assert answer["stats"]["accepted"] > 0
