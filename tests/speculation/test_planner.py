"""The planner at work on a simulated machine, whose clock moves only by what things cost."""

import zlib

import numpy as np
import pytest

from leadout import LLM, Draft
from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.llm import Target
from leadout.logits import HostLogits
from leadout.model import Abilities
from leadout.sampling.token_rules import TokenRules
from leadout.speculation.drafters.lookup import LookupDrafter
from leadout.speculation.drafters.protocol import Drafts, UserDrafter
from leadout.speculation.drafters.recycling import RecyclingDrafter
from leadout.text import Tokenizer
from tests.support.tiny_tokenizer import write_tokenizer

VOCAB, TOKENS = 300, 600


def chance_at(position, salt):
    return zlib.crc32(f"{position} {salt}".encode()) * 2654435761 % 2**32 / 2**32


def right_token(position):
    return 3 + int(chance_at(position, "token") * 290)


class Positions(list):
    def keep(self, length, slots=()):
        self[:] = self[:length] + [self[slot] for slot in slots]


class Machine:
    """The target, the drafter and the clock. The drafter's hit rate may depend on the position."""

    vocab_size, context_length = VOCAB, 10_000

    def __init__(self, pass_cost, draft_cost, hit_rate, second_guess=0.0):
        self.pass_cost, self.draft_cost = pass_cost, draft_cost
        self.hit_rate, self.second_guess = hit_rate, second_guess
        self.now, self.rows = 0.0, []

    def new_cache(self, source):
        return Positions()

    def forward(self, spans):
        self.now += self.pass_cost(rows := sum(len(span.tokens) for span in spans))
        self.rows.append(rows)
        wanted = []
        for span in spans:
            for parent in span.parents:
                span.cache.append(span.cache[parent] + 1 if parent >= 0 else 0)
            wanted += span.cache[len(span.cache) - span.scored :]
        return np.eye(VOCAB, dtype=np.float32)[[right_token(p + 1) for p in wanted]]

    def propose(self, queries):
        self.now += self.draft_cost
        return [self.draft(len(query.tokens)) for query in queries]

    def draft(self, position):
        luck, rate = chance_at(position, "luck"), self.hit_rate(position)
        first = right_token(position) if luck < rate else 0
        if not self.second_guess:
            return Draft([first])
        second = right_token(position) if rate <= luck < rate + self.second_guess else 1
        return Draft([first, second], [rate, self.second_guess], [-1, -1])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.from_folder(folder)


@pytest.fixture
def speedup(tokenizer):
    def run(machine, answers=1, drafter=None, prompt_length=1, **settings):
        target = Target("simulated", machine, tokenizer, TokenRules())
        llm = LLM(
            target, Drafts([drafter or UserDrafter(machine)], "simulated"), lambda: machine.now
        )
        length = TOKENS // answers
        outs = [
            llm.generate([5] * prompt_length, max_tokens=length, **settings) for _ in range(answers)
        ]
        assert outs[-1].token_ids == [
            right_token(p) for p in range(prompt_length, prompt_length + length)
        ]
        seconds = sum(out.stats.decode_seconds for out in outs)
        return (TOKENS - answers) * machine.pass_cost(1) / seconds

    return run


def flat(rows):
    return max(1 + 0.01 * rows, 0.11 * rows)


def steep(rows):
    return 0.6 + 0.4 * rows


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize("pass_cost", [flat, steep])
@pytest.mark.parametrize(("draft_cost", "hit_rate"), [(0.05, 0.7), (0.02, 0.92), (0.2, 0.8)])
def test_it_comes_close_to_the_best_fixed_length(speedup, rule, pass_cost, draft_cost, hit_rate):
    machine = Machine(pass_cost, draft_cost, lambda position: hit_rate)
    best = max(speedup(machine, draft_length=length) for length in (1, 2, 3, 5, 8))
    assert speedup(machine, rule=rule) > 0.93 * best


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize(
    ("pass_cost", "draft_cost", "hit_rate"),
    [(flat, 0.3, 0.0), (steep, 0.001, 0.05), (flat, 1.0, 0.7), (lambda rows: rows, 0.05, 0.7)],
)
def test_it_stops_drafting_when_nothing_pays(speedup, rule, pass_cost, draft_cost, hit_rate):
    assert speedup(Machine(pass_cost, draft_cost, lambda position: hit_rate), rule=rule) > 0.97


def test_short_answers_do_not_each_pay_to_find_a_drafter_useless(speedup):
    assert speedup(Machine(flat, 0.5, lambda position: 0.0), answers=20) > 0.97


def test_a_drafter_that_failed_one_request_still_serves_the_next(speedup):
    machine = Machine(flat, 0.1, lambda position: 0.9 * (machine.now > TOKENS / 2))
    assert speedup(machine, answers=4) > 1.25


def test_it_notices_when_a_useless_drafter_becomes_good(speedup):
    assert speedup(Machine(flat, 0.1, lambda position: 0.9 * (position > 150))) > 1.45


def test_a_tree_beats_any_chain_when_the_second_guess_is_often_right(speedup):
    machine = Machine(flat, 0.03, lambda position: 0.5, second_guess=0.35)
    best = max(speedup(machine, draft_length=length) for length in (2, 3, 4, 6))
    assert speedup(machine) > 1.2 * best


class WithPrefill(UserDrafter):
    """It takes a tenth of a pass for each token that it has not seen."""

    def missing(self, text, state):
        return len(text) - 1 - state.get("seen", 0)

    def prefill(self, query, most=PREFILL_ROWS):
        tokens = min(self.missing(query.tokens, query.state), most)
        query.state["seen"] = query.state.get("seen", 0) + tokens
        self._drafter.now += 0.1 * max(tokens, 0)

    def propose(self, queries):
        self.prefill(queries[0], 10_000)
        return super().propose(queries)


def test_a_long_prompt_is_prefilled_only_for_an_answer_that_can_repay_it(speedup):
    def after_a_long_prompt(answers):
        machine = Machine(flat, 0.02, lambda position: 0.8)
        return speedup(machine, answers, WithPrefill(machine), prompt_length=300)

    # Were it prefilled each time, ten tokens would take three times as long as without drafts.
    assert after_a_long_prompt(answers=60) > 0.93
    assert after_a_long_prompt(answers=3) > 1.6


class Proportional(WithPrefill):
    """It takes an eighth of the target's time for the same number of tokens."""

    def propose(self, queries):
        tokens = sum(1 + max(self.missing(q.tokens, q.state), 0) for q in queries)
        self._drafter.now += self._drafter.pass_cost(tokens) / 8
        for query in queries:
            query.state["seen"] = len(query.tokens)
        return [self._drafter.draft(len(query.tokens)) for query in queries]


@pytest.mark.parametrize("hit_rate", [0.05, 0.7])
def test_a_full_batch_is_hardly_slower_than_without_drafts(tokenizer, hit_rate):
    def seconds(speculate):
        machine = Machine(lambda rows: max(1 + 0.06 * rows, 0.22 * rows), 0, lambda _: hit_rate)
        target = Target("simulated", machine, tokenizer, TokenRules())
        llm = LLM(target, Drafts([Proportional(machine)], ""), lambda: machine.now)
        llm.generate_many([[5 + n] * 40 for n in range(32)], max_tokens=48, speculate=speculate)
        return machine.now

    assert seconds(speculate=False) / seconds(speculate=True) > 0.985


class Device(Machine, Abilities):
    """Rows are nearly free, and logits stay where they are unless a row is fetched."""

    tree_rows, waits = 32, 0

    def forward_on_device(self, spans, pending):
        device = self

        class Counted(HostLogits):
            def rank(self, rankings):
                device.waits += 1
                return super().rank(rankings)

            def row(self, index):
                raise AssertionError("a row was fetched")

        return Counted(self.forward(spans) * 20)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_device_gets_wide_trees_and_is_waited_for_once_a_step(tokenizer, temperature):
    device = Device(lambda rows: 1 + 0.002 * rows, 0.02, lambda position: 0.5, second_guess=0.3)
    drafters = [RecyclingDrafter(needs_cheap_rows=True), LookupDrafter(), UserDrafter(device)]
    target = Target("simulated", device, tokenizer, TokenRules())
    llm = LLM(target, Drafts(drafters, ""), lambda: device.now)
    outs = llm.generate_many([[5], [5]], max_tokens=100, temperature=temperature, seed=0)
    assert outs[0].token_ids == [*map(right_token, range(1, 101))]
    assert device.waits == len(device.rows)
    assert 32 < max(device.rows) <= 64


@pytest.mark.parametrize(("pass_cost", "takes_part"), [(steep, False), (lambda rows: 1, True)])
def test_beside_a_better_drafter_recycling_works_only_where_rows_are_cheap(
    tokenizer, pass_cost, takes_part
):
    machine, recycling = Machine(pass_cost, 0.01, lambda position: 0.9), RecyclingDrafter(True)
    observed = []
    recycling.observe = lambda tree, rows, state: observed.append(len(rows) == len(tree.scored))
    target = Target("simulated", machine, tokenizer, TokenRules())
    llm = LLM(target, Drafts([recycling, UserDrafter(machine)], ""), lambda: machine.now)
    llm.generate([5], max_tokens=300)
    assert (bool(observed), all(observed)) == (takes_part, True)
