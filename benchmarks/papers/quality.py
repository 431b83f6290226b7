"""How good an answer is, by Chen et al.'s measures."""

from rouge_score.rouge_scorer import RougeScorer  # type: ignore[import-untyped]

from benchmarks.humaneval_runner import passes, program_for
from benchmarks.papers.data import Row


def score_answer(row: Row, answer: str, run_code: bool) -> float | None:
    """ROUGE-2 against a reference, or whether a task's tests pass. None if code may not run."""
    if "test" in row:
        return float(passes(program_for(row, answer))) if run_code else None
    scores = RougeScorer(["rouge2"], use_stemmer=True).score(row["reference"], answer)
    return float(scores["rouge2"].fmeasure)
