"""On a clock that only passes move, a prediction can be held to what is then measured."""

import pytest

from leadout.bench.acceptance import trace_passage
from leadout.bench.benchmark import Benchmark
from leadout.bench.forecast import forecast
from leadout.bench.passages import Passage
from leadout.bench.prompts import BUILT_IN
from leadout.bench.replay import predict
from leadout.bench.report import build_report
from leadout.files import Prompt
from leadout.sampling.sampler import Sampler
from leadout.settings import Settings
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Reads

PROMPTS = [Prompt(0, id=p.id, category="all", text=p.text[:30]) for p in BUILT_IN]


def measured(target, drafts, clock, settings, prompts=PROMPTS):
    bench = Benchmark(target, drafts, settings, raw=True, traced=True, clock=clock)
    for prompt in prompts:
        bench.measure(prompt)
    bench.measure_machine(1)
    return build_report(bench, planned=len(prompts), load_seconds=0, threads=1)


@pytest.mark.parametrize(
    ("architecture", "sampling", "tolerance"),
    [
        ("llama", {}, 0.03),
        ("llama", {"temperature": 1}, 0.03),
        ("t5", {"temperature": 1}, 0.03),
        ("llama", {"temperature": 1, "rule": "rejection"}, 0.15),  # the texts differ
    ],
)
def test_the_best_length_gives_what_was_predicted(timed, architecture, sampling, tolerance):
    target, drafts, clock = timed(architecture)
    settings = {"max_tokens": 30, **sampling}
    (outlook,) = forecast(target, [drafts], PROMPTS, settings, raw=True, clock=clock).outlooks
    assert outlook.c == pytest.approx(0.05, rel=0.02)
    assert 0.2 < outlook.acceptance < 0.95
    # No rule accepts more than α, and the coupled rule no less than α / (2 − α).
    assert outlook.alpha / (2 - outlook.alpha) - 0.1 < outlook.acceptance < outlook.alpha + 0.1

    report = measured(target, drafts, clock, {**settings, "draft_length": outlook.best.length})
    gain = pytest.approx(report["summaries"][0]["all"]["decoding"]["value"], rel=tolerance)
    assert outlook.best.speedup == gain
    (own,) = (p for p in report["predicted"]["lengths"] if p["length"] == outlook.best.length)
    assert own["speedup"] == gain


def test_a_draft_as_dear_as_the_target_does_not_pay(timed):
    target, drafts, clock = timed(draft_seconds=1.0)
    found = forecast(target, [drafts], PROMPTS[:2], {"max_tokens": 20}, raw=True, clock=clock)
    assert found.outlooks[0].best.speedup < 1
    assert found.choice.length is None


def test_each_side_reads_the_prompt_itself_and_the_figures_follow_the_passes(timed):
    target, drafts, clock = timed()
    twice = [PROMPTS[0]] * 2
    report = measured(target, drafts, clock, {"max_tokens": 20, "draft_length": 3}, twice)
    for prompt in report["prompts"]:
        for run in prompt["plain"], *prompt["speculative"]:
            assert run["first_token_seconds"] == pytest.approx(1 + 0.01 * run["prompt_tokens"])
    group, (run,) = report["summaries"][0]["all"], report["prompts"][0]["speculative"]
    passes = len(run["chunks"]) - 1
    assert group["plain"]["median_gap_seconds"] == pytest.approx(1.01)
    assert group["plain"]["tokens_per_second"] == pytest.approx(1 / 1.01)
    assert group["tokens_per_pass"] == pytest.approx(19 / passes)
    assert group["rows_per_token"] == pytest.approx((sum(run["drafted"]) + passes) / 19)
    assert 0 < sum(run["accepted"]) < sum(run["drafted"])
    firsts = sum(map(bool, run["accepted"])) / sum(map(bool, run["drafted"]))
    assert group["acceptance_by_position"][0] == pytest.approx(firsts)


def test_under_the_coupled_rule_a_trace_costs_the_target_nothing(timed):
    target, drafts, clock = timed(draft_seconds=0)
    settings = {"max_tokens": 10, "temperature": 1, "draft_length": 2}
    result = Benchmark(target, drafts, settings, raw=True, traced=True, clock=clock).measure(
        PROMPTS[0]
    )
    assert any(result.trace.accepted)
    pair = result.pairs[2]
    assert clock() == pytest.approx(sum(pair.plain.waits) + sum(pair.speculative.waits))


def test_the_one_choice_is_the_fastest_run_and_bench_confirms_it(timed):
    target, drafts, clock = timed()
    found = forecast(target, [drafts], PROMPTS[:3], {"max_tokens": 30}, raw=True, clock=clock)
    choice, (outlook,) = found.choice, found.outlooks
    assert choice.length is None
    assert choice.speedup == outlook.measured > outlook.best.speedup
    report = measured(target, drafts, clock, {"max_tokens": 30}, PROMPTS[:3])
    gain = report["summaries"][0]["all"]["decoding"]["value"]
    assert choice.speedup == pytest.approx(gain, rel=0.02)


class Knowing(DeclaredDrafter):
    """It drafts 7 up to a depth, and notes how much it was shown."""

    def __init__(self, reads, depth=99):
        self.reads, self._depth, self.longest = reads, depth, 0

    def propose(self, queries):
        self.longest = max(self.longest, *(len(query.tokens) for query in queries))
        return [Draft([7 if query.drafted < self._depth else 8]) for query in queries]


def trace_of(target, drafter, prompt_length, **settings):
    sampler = Sampler(Settings(**settings), target.rules, 300, prompt_length, 31)
    text = Passage([5] * prompt_length, [], [7] * 31, sampler, 0, None, target.model)
    return trace_passage(target.model, [drafter], text)[0]


@pytest.mark.parametrize(("rule", "most"), [("coupled", 64 + 976 + 30), ("rejection", 2030)])
def test_a_drafter_reads_as_much_of_a_long_prompt_as_in_the_engine(timed, rule, most):
    trace_of(timed()[0], drafter := Knowing(Reads(whole_text=False)), 2000, rule=rule)
    assert drafter.longest == most


def test_a_head_is_judged_by_its_later_drafts_too(timed):
    trace = trace_of(timed()[0], Knowing(Reads(hidden_layers=[0]), depth=2), 5)
    assert all(trace.accepted)
    assert predict([trace], 5, {1: 1.0, 6: 1.0}, 0.0).tokens_per_pass == 3
