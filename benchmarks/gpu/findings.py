"""What the jobs find, and the report that is made of it."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

# A check passes or fails. A measurement meets its target or misses it, which is no failure.
PASSED, FAILED, MET, MISSED = "passed", "FAILED", "met", "missed"
NOT_MEASURED, UNFINISHED = "not measured", "UNFINISHED"
MOST_FAILURES = 12  # listed for a stage; one wrong kernel can fail hundreds of cases


@dataclass(frozen=True)
class Finding:
    what: str
    result: str
    verdict: str = ""
    target: str = ""
    is_timed: bool = False

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def read_findings(file: Path) -> list[Finding]:
    lines = file.read_text("utf-8").splitlines() if file.exists() else ()
    return [Finding(**json.loads(line)) for line in lines]


def passed(findings: Iterable[Finding]) -> bool:
    return all(finding.verdict not in (FAILED, UNFINISHED) for finding in findings)


def section(title: str, note: str, findings: Sequence[Finding]) -> str:
    """Markdown. Checks that passed alike share a row."""
    failures = [finding for finding in findings if finding.verdict == FAILED]
    counts = Counter(finding for finding in findings if finding.verdict != FAILED)
    rows = [("What", "Result", "Target", "Verdict"), ("---",) * 4]
    rows += [(each.what, each.result, each.target, FAILED) for each in failures[:MOST_FAILURES]]
    if (more := len(failures) - MOST_FAILURES) > 0:
        rows.append((f"{more} more", "see the logs", "", FAILED))
    for each, count in counts.items():
        what = each.what if count == 1 else f"{each.what} ({count} of them)"
        rows.append((what, each.result, each.target, each.verdict))
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows)
    table = "\n".join(f"| {' | '.join(row)} |" for row in cells)
    return f"## {title}\n\n{note}\n\n{table}\n"
