"""A report's opening: the result in one sentence, and where any texts differ."""

from dataclasses import dataclass
from os.path import commonprefix

from leadout.bench.report import Report

CHARACTERS_SHOWN = 60  # on each side of the first difference


@dataclass(frozen=True)
class Mismatch:
    """A speculative answer that should equal the plain one, and does not."""

    place: str
    shared: str  # the end of their common prefix
    plain: str  # the text after it, which is empty if the answer ends there
    speculative: str


def mismatches(report: Report) -> list[Mismatch]:
    return [
        _mismatch(prompt, run)
        for prompt in report["prompts"]
        for run in prompt["speculative"]
        if run["first_difference"] is not None
    ]


def verdict(report: Report) -> str:
    prompts, speed = report["prompts"], _speed(report["summaries"][0])
    if not report["complete"]:
        speed += " (in a run that was cut short)"
    if report["lossy"]:
        return f"LOSSY: with lenience, speculation {speed}, and changed what the model writes."
    if not report["comparable"]:
        return f"Speculation {speed}, and the texts were not compared, as this rule writes others."
    count = len(prompts) * len(report["summaries"])
    if wrong := len(mismatches(report)):
        excuse = ", as rounding allows on torch," if report["backend"] == "torch" else ","
        return (
            f"MISMATCH: {wrong} of {count} texts differed from plain decoding's{excuse} "
            f"and speculation {speed}."
        )
    texts = "the text was" if count == 1 else f"all {count} texts were"
    return f"Speculation {speed}, and {texts} identical to plain decoding's."


def _speed(summary: Report) -> str:
    group = summary["all"]
    if group is None:
        return "has no fair figure, as every answer ended in a loop"
    if group["decoding"] is None:
        return "has no figure, as no answer went past its first token"
    decoding, whole = group["decoding"]["value"], group["end_to_end"]["value"]
    slower = " (slower)" if round(decoding, 2) < 1 else ""
    return f"decoded {decoding:.2f}× as fast{slower}, {whole:.2f}× end to end"


def _mismatch(prompt: Report, run: Report) -> Mismatch:
    plain, speculative = prompt["plain"]["text"], run["text"]
    fork = len(commonprefix([plain, speculative]))  # noqa: RUF071 - these are not paths
    start = max(0, fork - CHARACTERS_SHOWN)
    length = "" if run["draft_length"] is None else f", with draft length {run['draft_length']}"
    spelling = " (other tokens for the same characters)" if plain == speculative else ""
    return Mismatch(
        f"{prompt['id']} at token {run['first_difference']}{length}{spelling}",
        "…" * (start > 0) + plain[start:fork],
        _excerpt(plain[fork:]),
        _excerpt(speculative[fork:]),
    )


def _excerpt(text: str) -> str:
    return text[:CHARACTERS_SHOWN] + "…" * (len(text) > CHARACTERS_SHOWN)
