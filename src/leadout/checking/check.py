"""Writes many short answers with drafts, and tests them against plain decoding's distribution."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, score_together
from leadout.checking import toy
from leadout.checking.tally import Tally
from leadout.engine.inputs import Prompt, Target
from leadout.errors import LeadoutError
from leadout.kernels import mix, open_cpu
from leadout.llm import LLM
from leadout.loading.drafts import DraftChoice, DraftLoader
from leadout.model import abilities
from leadout.rules import Rule
from leadout.sampling.sampler import Sampler
from leadout.settings import LoadSettings, Settings, from_keywords

FALSE_ALARM = 1e-4  # the probability that an exact method fails by chance
ENOUGH_ACCEPTED = 50  # with fewer drafts than this accepted, a pass would say nothing
TOY_SAMPLES, REAL_SAMPLES = 2000, 100
# Used alternately. Short drafts are often all accepted, which tests the bonus token.
DRAFT_LENGTHS = (1, 3)
REAL_PROMPT = "Once upon a time, there was a"
REAL_TOP_K = 4  # a few hundred tokens can test only a distribution this narrow


@dataclass(frozen=True)
class CheckReport:
    tokens: int
    drafted: int
    accepted: int
    p_value: float  # how likely an exact method is to fit this badly
    worst_fit: str

    @property
    def biased(self) -> bool:
        return self.p_value < FALSE_ALARM

    @property
    def exact(self) -> bool:
        """True if no bias was detected and enough drafts were accepted. It is not a proof."""
        return not self.biased and self.accepted >= ENOUGH_ACCEPTED

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        drafts = f"{self.accepted} of {self.drafted} drafts accepted"
        if self.biased:
            return f"biased: {self.worst_fit} (p = {self.p_value:.1g}; {drafts})"
        if self.exact:
            return f"exact, as far as {self.tokens} tokens show (p = {self.p_value:.1g}; {drafts})"
        return (
            f"inconclusive: {drafts}, and the check needs {ENOUGH_ACCEPTED}; raise samples, "
            "or pass an llm and a prompt that suit the drafter"
        )


def check(
    drafter: DraftChoice = None,
    rule: str | Rule = "rejection",
    *,
    llm: LLM | None = None,
    prompt: Prompt | None = None,
    samples: int | None = None,
    **settings: Any,
) -> CheckReport:
    """Test whether `drafter` and `rule` keep the target's distribution.

    The target is a built-in model with five tokens, or `llm`. With no `drafter`, its own drafts.
    The default rule is one that trusts a drafter's `probs`. `settings` are those of `generate`.
    """
    if not isinstance(llm, LLM | None):
        raise LeadoutError(f"llm cannot be a {type(llm).__name__}; pass what leadout.load returns")
    if samples is None:
        samples = REAL_SAMPLES if llm else TOY_SAMPLES
    if type(samples) is not int or samples < 1:
        raise LeadoutError(f"samples must be a whole number, 1 or more, not {samples!r}")
    if prompt is None:
        prompt = REAL_PROMPT if llm else toy.PROMPT
    defaults = {"temperature": 1, "max_tokens": 8, "seed": 0, "rule": rule}
    settings = defaults | {"top_k": REAL_TOP_K if llm else 0} | settings
    checked = from_keywords(Settings, settings)
    if checked.num_beams > 1:
        raise LeadoutError("beam search has no distribution to check; leave out num_beams")
    if any(item is not None for item in (checked.json_schema, checked.regex, checked.grammar)):
        raise LeadoutError("check cannot follow a json_schema, regex or grammar; leave it out")
    if llm and not abilities(llm._target.model).rolls_back:
        raise LeadoutError("this model cannot roll back, so it takes no drafts; pass another llm")

    llm = _with_drafter(llm, drafter)
    tokens = llm.encode(prompt) if isinstance(prompt, str) else prompt
    answers: Counter[tuple[int, ...]] = Counter()
    drafted = accepted = 0
    for sample in range(samples):
        seed = None if checked.seed is None else mix(checked.seed % 2**64, sample)
        length = DRAFT_LENGTHS[sample % len(DRAFT_LENGTHS)]
        options: dict[str, Any] = {"draft_length": length, **settings, "seed": seed}
        answer = llm.generate(tokens, **options)
        answers[tuple(answer.token_ids)] += 1
        drafted, accepted = drafted + answer.stats.drafted, accepted + answer.stats.accepted
    tally = _tally(llm._target, llm._engine.inputs.prompt_tokens(tokens), checked, answers)
    written = sum(map(len, answers.elements()))
    return CheckReport(written, drafted, accepted, *tally.least_likely())


def _with_drafter(llm: LLM | None, drafter: DraftChoice) -> LLM:
    if drafter is None:
        return llm or toy.toy_llm()
    tokenizer = llm._target.tokenizer if llm else toy.toy_tokenizer()
    drafts = DraftLoader(None, tokenizer, LoadSettings(), open_cpu(1)).load(drafter)
    return LLM(llm._target, drafts) if llm else toy.toy_llm(drafts)


def _tally(
    target: Target, prompt: Sequence[int], settings: Settings, answers: Counter[tuple[int, ...]]
) -> Tally:
    """Score each answer again, outside the engine, to get each token's true probability."""
    model, source = target.model, tuple[int, ...]()
    if target.rules.decoder_start is not None:
        prompt, source = [target.rules.decoder_start], tuple(prompt)
    room = model.context_length - len(prompt)
    max_tokens = min(room, settings.max_tokens or room)
    sampler = Sampler(settings, target.rules, model.vocab_size, len(prompt), max_tokens)
    cache, tally = CachedTokens(model, source), Tally()
    while cache.missing(prompt) > PREFILL_ROWS:
        model.forward([cache.prefill(prompt)])
    for answer, times in answers.items():
        paths = [answer[:length] for length in range(len(answer))]
        (rows,) = score_together(model, [cache.score(prompt, paths)])
        for path, token, logits in zip(paths, answer, rows, strict=True):
            tally.add(path, token, sampler.distribution([*prompt, *path], logits), times)
    return tally
