import json
import re
import signal
from html import unescape

import pytest

from tests.support.tiny_models import write_gpt2

HOSTILE = "<script>\x1b[2J"


def visible(html):
    return unescape(re.sub("<[^>]*>", "", html))


@pytest.fixture
def bench(command, tiny_flags, tiny_draft, tmp_path, monkeypatch):
    """Runs the command, and gives the outcome and the JSON report."""
    monkeypatch.setattr("leadout.kernels.bandwidth.PROBE_BYTES", 1)

    def run(*flags, draft=tiny_draft, model=tiny_flags, stdin=b""):
        path = tmp_path / "report.json"
        flags = [*model, "--draft", draft, "--max-tokens", 16, "--json", path, *flags]
        outcome = command("bench", *flags, stdin=stdin)
        return outcome, json.loads(path.read_text()) if path.exists() else None

    return run


def test_the_report_has_every_figure_for_every_category(bench, tmp_path):
    outcome, report = bench("--sweep", "1,3", "--html", page := tmp_path / "report.html")
    assert outcome.status == 0
    pooled = report["summaries"][0]["all"]
    opening = outcome.out.splitlines()[0]
    assert opening.startswith(f"Speculation decoded {pooled['decoding']['value']:.2f}× as fast")
    assert (
        f"{pooled['end_to_end']['value']:.2f}× end to end, and all 18 texts were ident" in opening
    )
    assert (report["format"], report["version"], report["complete"]) == ("leadout-bench", 1, True)
    assert [summary["draft_length"] for summary in report["summaries"]] == [None, 1, 3]
    categories = report["summaries"][2]["categories"]
    assert list(categories) == ["chat", "code", "writing"]
    for name, group in categories.items():
        assert group["identical"] is True
        assert group["decoding"]["low"] <= group["decoding"]["value"] <= group["decoding"]["high"]
        assert 1 < group["tokens_per_pass"] < 4
        assert group["rows_per_token"] > 1
        assert group["plain_bytes_per_second"] > 0
        assert all(value > 0 for value in group["speculative"].values())
        assert outcome.out.count(f"\n{name} ") == 3
    html = page.read_bytes().decode()
    text = visible(html)
    assert text.index(opening) < text.index("Speed-up, with") < text.index("Traces")
    for prompt in report["prompts"]:
        assert f"Prompt: {prompt['messages'][0]['content']}" in text
        assert prompt["plain"]["text"] in visible(html)
    assert html.count('<circle class="measured"') == 2
    assert '<polyline class="replayed" points="50.0,' in html
    assert "http" not in html.replace("http-equiv", "")


def test_a_mismatch_fails_the_run_and_is_in_the_report(bench, tmp_path):
    (rule := tmp_path / "rule.py").write_text(
        "def trusting(drafts, q, p, noise):\n    return [*drafts, noise.draw(p[-1])]\n"
    )
    flags = "--draft-length", 3, "--limit", 2, "--html", (page := tmp_path / "report.html")
    outcome, report = bench("--rule", f"{rule}:trusting", *flags)
    assert outcome.status == 1
    assert outcome.out.startswith("MISMATCH: 2 of 2 texts differed")
    html = page.read_bytes().decode()
    assert 'class="mismatch">MISMATCH: 2 of 2' in html
    marked = map(unescape, re.findall("<mark>([^<]*)", html))
    for prompt in report["prompts"]:
        plain, (run,) = prompt["plain"]["text"], prompt["speculative"]
        fork = next(at for at, (a, b) in enumerate(zip(plain, run["text"], strict=False)) if a != b)
        assert f"part in {prompt['id']} at token {run['first_difference']}" in outcome.out
        for name, rest in ("then plain", plain[fork:]), ("speculative", run["text"][fork:]):
            assert f"{name}: {rest!r}" in outcome.out
            assert next(marked) == rest.replace("\n", "\\n")
    assert "speculation changed the text" in outcome.err
    assert report["summaries"][0]["all"]["identical"] is False


def test_a_rule_that_keeps_only_the_distribution_is_not_compared_and_lenience_is_marked(bench):
    flags = "--rule", "rejection", "--temperature", 1, "--lenience", 0.5, "--draft-length", 2
    outcome, report = bench(*flags, "--limit", 2)
    assert outcome.status == 0
    assert report["lossy"]
    assert report["summaries"][0]["all"]["identical"] is None
    assert "LOSSY" in outcome.out


def test_names_from_a_file_stay_text(bench, tmp_path):
    row = json.dumps({"id": HOSTILE, "category": HOSTILE, "prompt": HOSTILE}).encode()
    outcome, _ = bench("--prompts", "-", "--html", page := tmp_path / "report.html", stdin=row)
    assert outcome.status == 0
    assert "\x1b" not in outcome.out + outcome.err
    assert "<script>" not in page.read_text()
    assert "&lt;script&gt;" in page.read_text()


def test_a_model_without_a_template_takes_prompts_raw_and_long_ones_are_left_out(bench, tmp_path):
    model = write_gpt2(tmp_path / "model")
    (model / "tokenizer_config.json").write_text("{}")
    (prompts := tmp_path / "prompts.txt").write_text("Hello\n" + "7 " * 5000)
    outcome, report = bench(
        "--prompts", prompts, draft="lookup", model=["--model", model, "--threads", 1]
    )
    assert report["settings"]["raw"]
    assert [prompt["id"] for prompt in report["prompts"]] == ["line 1"]
    assert "leaving out line 2" in outcome.err


def test_a_trace_shows_emoji_that_are_split_over_tokens(bench, tmp_path):
    flags = "--regex", "[😀-😏]{4}", "--draft-length", 3
    _, report = bench(*flags, "--html", page := tmp_path / "report.html")
    html = page.read_text()
    assert re.search('data-text="[😀-😏]', html)
    assert "\ufffd" not in html
    assert report["prompts"][0]["plain"]["text"] in visible(html)


def test_a_constraint_is_timed_but_not_predicted(bench):
    outcome, report = bench("--regex", "[a-z]{60}", "--draft-length", 2, "--limit", 2)
    assert outcome.status == 0
    assert all(prompt["plain"]["text"].isalpha() for prompt in report["prompts"])
    assert report["predicted"] is None


def test_the_torch_backend_is_measured_and_named(bench):
    outcome, report = bench("--backend", "torch", "--draft-length", 2, "--limit", 2)
    assert outcome.status == 0
    assert "torch on cpu" in outcome.out
    assert report["summaries"][0]["all"]["tokens_per_pass"] > 1
    assert report["predicted"]["acceptance"] > 0
    assert report["bandwidth"]["plain_bytes_per_second"] > 0


@pytest.mark.parametrize("name", ["bench", "plan"])
def test_a_model_that_cannot_roll_back_is_refused(command, tiny_flags, monkeypatch, name):
    monkeypatch.setattr(
        "leadout.backends.native.model.NativeModel.rolls_back", False, raising=False
    )
    outcome = command(name, *tiny_flags)
    assert (outcome.status, outcome.out) == (1, "")
    assert "nothing to compare" in outcome.err.splitlines()[-1]


def test_ctrl_c_keeps_the_prompts_that_are_done(spawn, tiny_flags, stalling_draft, tmp_path):
    flags = *stalling_draft(45), "--max-tokens", 8, "--json", (path := tmp_path / "report.json")
    child = spawn("bench", *tiny_flags, *flags)
    assert b"stalled\n" in iter(child.stderr.readline, b"")
    child.send_signal(signal.SIGINT)
    out, err = child.communicate()
    assert (child.returncode, err) == (130, b"leadout: interrupted\n")
    assert b"The run was cut short" in out
    report = json.loads(path.read_text())
    assert not report["complete"]
    assert 0 < len(report["prompts"]) < report["planned_prompts"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--draft", "none"], "nothing to compare"),
        (["--no-speculate"], "nothing to compare"),
        (["--num-beams", "2"], "--num-beams"),
        (["--max-tokens", "1"], "--max-tokens"),
        (["--max-tokens", "0", "--prompt-logprobs", "1"], "--max-tokens"),
        (["--receipt"], "--receipt"),
        (["--sweep", "2,,x"], "--sweep"),
        (["--json", "missing/report.json"], "missing"),
        (["--json", "prompts.txt", "--prompts", "prompts.txt"], "overwritten"),
    ],
)
def test_bad_flags_are_refused_before_a_model_loads(command, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in command("bench", "--model", tmp_path / "absent", *flags).refusal()
