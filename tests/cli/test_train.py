import fcntl
import json
import random
import re
import shutil
import signal

import pytest
import transformers

import leadout
from leadout.train import trainer
from tests.support.rig import assert_mixed
from tests.support.tiny_models import write_gpt2, write_llama, write_t5

WRITERS = {"llama": write_llama, "gpt2": write_gpt2, "t5": write_t5}
# The epochs run out long before the minutes, so that no result depends on the clock.
QUICK = ["--max-tokens", 16, "--threads", 1, "--minutes", 600]


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(["rain", "sun", "north", "east"], k=5)) for _ in range(count)]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join(sentences(200)))
    return path


@pytest.fixture(scope="module")
def few_prompts(tmp_path_factory):
    """For heads, which train for four times as many epochs."""
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join(sentences(66)))
    return path


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(trainer, "CPU_BATCH", 200)


def alphas(outcome):
    assert outcome.status == 0, outcome.err
    return map(float, re.search(r"(\S+) before, (\S+) after", outcome.err).groups())


def assert_same_text(target, draft, **options):
    llm, outs = leadout.load(target, draft, threads=1, **options), []
    for settings in {"draft_length": 3}, {}, {"temperature": 0.7, "seed": 1}, {"num_beams": 2}:
        texts, settings = sentences(4, seed=1), settings | {"max_tokens": 16}
        outs += llm.generate_many(texts, **settings)
        plain = llm.generate_many(texts, speculate=False, **settings)
        assert [out.token_ids for out in outs[-4:]] == [out.token_ids for out in plain]
    assert_mixed(*outs[:4])


@pytest.mark.parametrize("kind", WRITERS)
def test_distilling_raises_alpha_and_saves_an_ordinary_checkpoint(command, prompts, tmp_path, kind):
    target, start = WRITERS[kind](tmp_path / "target"), WRITERS[kind](tmp_path / "start", noise=0.5)
    out = tmp_path / "my draft"
    flags = ["--model", target, "--draft", start, "--prompts", prompts, "--raw", "--out", out]
    outcome = command("train", "distill", *flags, *QUICK)
    before, after = alphas(outcome)
    assert after > before + 0.02
    assert outcome.out == f"--draft '{out}'\n"
    assert_same_text(target, out)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    assert not any(auto.from_pretrained(out, output_loading_info=True)[1].values())
    assert {path.suffix for path in out.rglob("*.*")} == {".json", ".safetensors"}


def test_a_text_can_stand_in_for_prompts(command, prompts, tiny_target, tmp_path):
    start, out = write_llama(tmp_path / "start", noise=0.5), tmp_path / "out"
    flags = ["--model", tiny_target, "--draft", start, "--text", prompts, "--temperature", 1]
    before, after = alphas(command("train", "distill", *flags, "--out", out, *QUICK))
    assert after > before + 0.02


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_head_learns_and_drafts_as_well_as_it_was_judged(
    command, few_prompts, tiny_target, tmp_path, caplog, backend
):
    out, common = tmp_path / "head", ["--model", tiny_target, "--raw", "--backend", backend]
    before, after = alphas(
        command("train", "head", *common, "--prompts", few_prompts, "--out", out, *QUICK)
    )
    assert after > before + 0.1
    for runs_on in "native", "torch":
        assert_same_text(tiny_target, out, backend=runs_on, cache="f32")

    # The saved head, on the kernels, is the one that was trained.
    flags = ["--draft", out, "--prompts", few_prompts, "--limit", 40, "--max-tokens", 16]
    planned = command("plan", *common, *flags, "--draft-length", 1, "--threads", 1).out
    assert float(re.search(r"head .*?× +(\S+)", planned)[1]) > 0.75 * after

    leadout.load(shutil.copytree(tiny_target, tmp_path / "copy"), out, weights="int8")
    assert "was trained for" not in caplog.text
    leadout.load(write_llama(tmp_path / "other", seed=1), out)
    assert f"was trained for '{tiny_target}'" in caplog.text


def test_a_killed_run_resumes_and_a_useless_draft_is_called_so(
    command, spawn, few_prompts, tiny_target, tmp_path, monkeypatch
):
    out = tmp_path / "head"
    flags = ["--model", tiny_target, "--prompts", few_prompts, "--raw", "--out", out]
    line = ["train", "head", *flags, *QUICK]
    child, evaluations = spawn(*line), 0
    while evaluations < 2:
        evaluations += b"tokens trained on" in next(child.stderr)
    child.send_signal(signal.SIGKILL)
    child.wait()
    journal, examples = out / "training/journal.json", out / "training/examples"
    killed = json.loads(journal.read_text())
    times = {path: path.stat().st_mtime_ns for path in examples.iterdir()}
    assert not killed["finished"]

    assert "another model, data or flags" in command(*line, "--temperature", 1).refusal()
    moved = line[line.index(tiny_target)] = shutil.copytree(tiny_target, tmp_path / "moved")
    weights = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert "another model, data or flags" in command(*line).refusal()
    (moved / "model.safetensors").write_bytes(weights)
    monkeypatch.setattr("leadout.cli.train.CLEAR_GAIN", 1000)
    outcome = command(*line)
    before, after = alphas(outcome)
    assert after > before
    assert "resuming from minute" in outcome.err
    assert "no better than auto" in outcome.err
    assert json.loads(journal.read_text())["curve"][:2] == killed["curve"][:2]
    assert times == {path: path.stat().st_mtime_ns for path in examples.iterdir()}


def test_the_minutes_end_the_run(command, prompts, tiny_target, tmp_path):
    flags = ["--model", tiny_target, "--prompts", prompts, "--out", tmp_path, "--minutes", 1e-6]
    assert command("train", "head", *flags, "--max-tokens", 4).status == 0
    assert 2 <= len([*(tmp_path / "training/examples").iterdir()]) <= 34
    assert len(json.loads((tmp_path / "training/journal.json").read_text())["curve"]) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("distill --prompts PROMPTS", "leadout train head"),
        ("distill --prompts PROMPTS --draft T5", "another kind of model"),
        ("head", "either --prompts or --text"),
        ("head --prompts PROMPTS --text PROMPTS", "either --prompts or --text"),
        ("head --text PROMPTS --raw", "read as it is"),
        ("head --prompts PROMPTS --minutes 0", "above 0"),
        ("head --prompts PROMPTS --minutes nan", "above 0"),
        ("head --prompts ONE", "two usable prompts"),
        ("head --text EMPTY", "two usable prompts"),
        ("head --prompts PROMPTS --device nonesuch", "cannot be used"),
    ],
)
def test_bad_input_is_refused(command, prompts, tiny_flags, tiny_pairs, tmp_path, line, cause):
    names = {"PROMPTS": prompts, "T5": tiny_pairs["t5"][0]}
    for name, text in ("ONE", "again\nagain"), ("EMPTY", ""):
        names[name] = tmp_path / name
        names[name].write_text(text)
    words = [names.get(word, word) for word in line.split()]
    flags = [*tiny_flags, "--max-tokens", 4, "--out", tmp_path / "out"]
    assert cause in command("train", *words, *flags).refusal()


def test_other_files_and_other_runs_are_left_alone(command, prompts, tiny_flags, tmp_path):
    line = ["train", "head", *tiny_flags, "--prompts", prompts, "--out", tmp_path]
    (tmp_path / "config.json").write_text("mine")
    assert "holds other files" in command(*line).refusal()
    (tmp_path / "training").mkdir()
    with (tmp_path / "training/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run" in command(*line).refusal()
    assert (tmp_path / "config.json").read_text() == "mine"
