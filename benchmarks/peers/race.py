"""The engines answer each prompt in turn, so that drift in the machine's speed affects all
alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

import leadout
from benchmarks.peers.report import Report, progress

# Longer than any engine's threads spin for work before they sleep.
SETTLE_SECONDS = 0.25
WARM_UP_TOKENS = 12


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]  # with the end token
    decode_seconds: float  # from the first token to the last, a draft's prefill included


Writer = Callable[[Sequence[int], int], Answer]  # of a prompt and the most tokens to write
Engines = Mapping[str, Mapping[str, Writer]]  # by engine and by mode; "plain" comes first


def leadout_writers(llm: leadout.LLM) -> dict[str, Writer]:
    def write(prompt: Sequence[int], max_tokens: int, speculate: bool) -> Answer:
        if not speculate:
            # The speculative run then reuses the target's prefill, but must still prefill the
            # draft.
            llm.clear_cache()
        answer = llm.generate(prompt, max_tokens=max_tokens, speculate=speculate)
        return Answer(answer.token_ids, answer.stats.decode_seconds)

    return {
        "plain": lambda prompt, max_tokens: write(prompt, max_tokens, False),
        "speculative": lambda prompt, max_tokens: write(prompt, max_tokens, True),
    }


def race(
    title: str,
    engines: Engines,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    report: Report,
) -> dict[tuple[str, str], list[Answer]]:
    """The first prompt only warms the engines up."""
    answers: dict[tuple[str, str], list[Answer]] = {}
    for number, prompt in enumerate(prompts):
        for engine in sorted(engines, reverse=number % 2 == 1):
            for mode, write in engines[engine].items():
                time.sleep(SETTLE_SECONDS)
                answer = write(prompt, max_tokens if number else WARM_UP_TOKENS)
                if number:
                    answers.setdefault((engine, mode), []).append(answer)
                    progress(f"{title}, prompt {number}: {engine} {mode} {speed([answer]):.1f}/s")
        kept = {" ".join(key): [*map(asdict, own)] for key, own in answers.items()}
        report.keep(f"{title}: answers", kept)
    return {(engine, mode): answers[engine, mode] for engine in engines for mode in engines[engine]}


def speed(answers: Sequence[Answer]) -> float:
    """Tokens a second. An answer's first token belongs to its prefill."""
    seconds = sum(answer.decode_seconds for answer in answers)
    return sum(len(answer.token_ids) - 1 for answer in answers) / seconds if seconds > 0 else 0.0


def ratio(ours: Sequence[Answer], theirs: Sequence[Answer]) -> str:
    """Our speed over theirs, with a 95% bootstrap interval over prompts."""
    pairs = [pair for pair in zip(ours, theirs, strict=True) if all(speed([a]) for a in pair)]
    if not pairs:
        return "no answer had two tokens"

    def over(chosen: Sequence[int]) -> float:
        return speed([pairs[i][0] for i in chosen]) / speed([pairs[i][1] for i in chosen])

    text = f"{over(range(len(pairs))):.2f}×"
    if len(pairs) < 3:
        return text
    resamples = np.random.default_rng(0).integers(len(pairs), size=(2000, len(pairs)))
    low, high = np.percentile([over(chosen) for chosen in resamples], [2.5, 97.5])
    return f"{text} ({low:.2f}–{high:.2f})"


def report_race(
    title: str, answers: Mapping[tuple[str, str], list[Answer]], note: str, report: Report
) -> None:
    def same(own: Sequence[Answer], other: Sequence[Answer]) -> str:
        equal = sum(a.token_ids == b.token_ids for a, b in zip(own, other, strict=True))
        return f"{equal} of {len(own)}"

    plain, speculative = answers["leadout", "plain"], answers["leadout", "speculative"]
    rows = [
        {
            "Engine": engine,
            "Decoding": mode,
            "Tokens/s": f"{speed(own):.1f}",
            "leadout speculative over it": "" if own is speculative else ratio(speculative, own),
            "Same text as its plain": ""
            if mode == "plain"
            else same(own, answers[engine, "plain"]),
        }
        for (engine, mode), own in answers.items()
    ]
    peer, best = max(
        (key for key in answers if key[0] != "leadout"), key=lambda key: speed(answers[key])
    )
    report.table(
        title,
        rows,
        f"leadout over the best of {peer} ({best}): {ratio(speculative, answers[peer, best])}. "
        f"Plain over plain: {ratio(plain, answers[peer, 'plain'])}, with the same text on "
        f"{same(plain, answers[peer, 'plain'])}. {len(plain)} prompts, greedy, "
        f"{sum(len(answer.token_ids) for answer in plain)} new tokens; brackets hold 95% bootstrap "
        f"intervals. {note}",
    )
