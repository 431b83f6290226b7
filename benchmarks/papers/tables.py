"""Each experiment's results as Markdown, beside the paper's."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.papers import published
from benchmarks.papers.experiments import CHEN_LENGTH, HUMANEVAL, SWEPT_LENGTHS, Case, Experiment
from benchmarks.papers.results import (
    DEFAULTS,
    PLAIN,
    CaseResult,
    Result,
    Sample,
    alpha,
    score,
    speedup,
    variant,
)
from leadout import theory

Cases = Sequence[tuple[Case, CaseResult]]
_EXPECTED = ("Expected, flat", "Expected, by rows")


def finished_cases(experiment: Experiment, result: Result) -> Cases:
    """Those with the two prompts that an interval needs."""
    saved = [(case, result["cases"].get(case.title)) for case in experiment.cases]
    return [(case, found) for case, found in saved if found and len(found["samples"]) > 1]


def swept(found: CaseResult, draft: str) -> list[Sample]:
    return [s for s in found["samples"] if variant(draft, SWEPT_LENGTHS[-1]) in s["runs"]]


def expected(
    found: CaseResult, samples: Sequence[Sample], draft: str, gamma: int
) -> tuple[float, float]:
    """The speed-up with the paper's flat cost, and with the measured cost by rows."""
    arguments = min(1, alpha(samples, draft).value), gamma, found["c"][draft]
    return theory.speedup(*arguments), theory.speedup(*arguments, row_costs=found["row_costs"])


def markdown(experiment: Experiment, result: Result) -> str:
    cases = finished_cases(experiment, result)
    if not experiment.timed:
        return f"Target: `{result['target']}`.\n\n{_acceptance(cases)}"
    tables = _leviathan(cases) if experiment.draft_length is None else _chen(cases)
    opening = f"Target: `{result['target']}`, on {result['machine']}."
    return "\n\n".join([opening, *tables, _defaults(cases)])


def _acceptance(cases: Cases) -> str:
    rows = [
        [
            case.title,
            draft,
            f"{_paper_alpha(case, draft):.2f}",
            f"{alpha(found['samples'], draft):.2f}",
            len(found["samples"]),
            sum(len(sample["overlaps"][draft]) for sample in found["samples"]),
        ]
        for case, found in cases
        for draft in found["samples"][0]["overlaps"]
    ]
    return _table(["Task", "Draft", "Paper's α", "Our α", "Prompts", "Tokens"], rows)


def _leviathan(cases: Cases) -> Iterator[str]:
    rows = []
    for case, found in cases:
        for draft, gamma in found["gamma"].items():
            paper = published.T5_SPEED.get((case.title, draft))
            theirs = "{}, {} / {}".format(*paper) if paper else "–"
            ours = _speed_cells(found, found["samples"], draft, gamma)
            rows.append([case.title, draft, f"{_paper_alpha(case, draft):.2f}", theirs, *ours])
    paper_columns = ["Paper's α", "Paper's γ, expected / measured"]
    yield _table(["Task", "Draft", *paper_columns, "α", "c", "γ", *_EXPECTED, "Measured"], rows)


def _chen(cases: Cases) -> Iterator[str]:
    speed, quality, sweep = [], [], []
    for case, found in cases:
        (draft,), samples = found["gamma"], found["samples"]
        their_speedup, their_quality = published.CHINCHILLA[case.title]
        speed.append([case.title, their_speedup, *_speed_cells(found, samples, draft, CHEN_LENGTH)])

        measure = "pass@1" if case.task.file == HUMANEVAL.file else "ROUGE-2"
        scores = [
            f"{score(samples, name):.3f}" if samples[0]["scores"] else "needs `--run-code`"
            for name in (PLAIN, variant(draft, CHEN_LENGTH))
        ]
        quality.append([case.title, measure, their_quality, *scores, len(samples)])

        if few := swept(found, draft):
            cells = [f"{speedup(few, variant(draft, gamma)):.2f}" for gamma in SWEPT_LENGTHS]
            sweep.append([case.title, len(few), *cells])
    yield _table(["Task", "Paper's speed-up", "α", "c", "γ", *_EXPECTED, "Measured"], speed)
    yield _table(["Task", "Measure", "Paper's", "Plain", "Speculative", "Prompts"], quality)
    if sweep:
        yield _table(["Speed-up", "Prompts", *(f"γ={gamma}" for gamma in SWEPT_LENGTHS)], sweep)


def _defaults(cases: Cases) -> str:
    rows = []
    for case, found in cases:
        samples, costs = found["samples"], found["row_costs"]
        tokens = sum(sample["runs"][PLAIN]["tokens"] for sample in samples)
        seconds = sum(sample["runs"][PLAIN]["seconds"] for sample in samples)
        size = [len(samples), found["max_tokens"], tokens]
        plain = [f"{tokens / (seconds or 1):.1f}", f"{costs[7] / costs[0]:.2f}"]
        rows.append([case.title, *size, *plain, f"{speedup(samples, DEFAULTS):.2f}"])
    header = ["Task", "Prompts", "Token cap", "Plain tokens", "Plain tokens/s", "8 rows over 1"]
    return _table([*header, "Speed-up with leadout's defaults"], rows)


def _speed_cells(found: CaseResult, samples: Sequence[Sample], draft: str, gamma: int) -> list[str]:
    return [
        f"{alpha(samples, draft):.2f}",
        f"{found['c'][draft]:.3f}",
        str(gamma),
        *(f"{value:.2f}" for value in expected(found, samples, draft, gamma)),
        f"{speedup(samples, variant(draft, gamma)):.2f}",
    ]


def _paper_alpha(case: Case, draft: str) -> float:
    return published.ALPHA[case.task.title, draft][int(case.temperature)]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
