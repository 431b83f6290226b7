"""A report as sentences and tables, for both the terminal and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from leadout.bench.report import Report
from leadout.machine import format_bytes

POSITIONS_SHOWN = 8


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def heading(report: Report) -> list[str]:
    machine, settings = report["machine"], report["settings"]
    runner = (
        f"{machine['kernels']} kernels" if machine["kernels"] else f"torch on {machine['device']}"
    )
    return [
        f"{report['model']} ({report['weights']}), drafted by {report['draft']}",
        f"{machine['cpu']}, {runner}, threads: {machine['threads']}",
        f"{len(report['prompts'])} of {report['planned_prompts']} prompts, up to "
        f"{settings['max_tokens']} tokens, temperature {settings['temperature']:g}, "
        f"rule {settings['rule']}",
    ]


def tables(report: Report) -> Iterator[Table]:
    main = report["summaries"][0]
    groups = list(main["categories"].items())
    if len(groups) > 1:
        groups.append(("(all)", main["all"]))
    if main["looping"]:
        groups.append(("(looping)", main["looping"]))
    limit = report["bandwidth"]["limit_bytes_per_second"]
    lossy = ", LOSSY" if report["lossy"] else ""

    speed = [_speed(name, group) for name, group in groups]
    if len(main["categories"]) > 1:
        mean = ["(mean)", "", "", "", *map(_interval, main["mean"].values()), ""]
        speed.insert(len(main["categories"]), mean)
    yield Table(
        f"Speed-up, with its 95% interval (draft length: {_length(main)}{lossy})",
        ["", "n", "plain\ntok/s", "spec.\ntok/s", "decoding", "end to end", "same"],
        speed,
    )
    yield Table(
        "Waiting, in ms (plain / speculative), and how fast plain decoding reads weights",
        ["", "first token", "median gap", "99th-pct.\ngap", "GB/s", "of the\nlimit"],
        [[*_waiting(name, group), *_reading(group, limit)] for name, group in groups],
    )
    yield Table(
        "Drafts",
        ["", "tokens\nper pass", "rows\nper token", "% accepted, by position"],
        [_drafts(name, group) for name, group in groups],
    )
    fixed = [summary["draft_length"] is not None for summary in report["summaries"]]
    if any(fixed) and main["all"]:
        yield Table(
            f"Decoding speed-up by draft length{lossy}",
            ["length", "measured", "predicted", "formula", "tokens\nper pass", "same"],
            [_swept(summary, report["predicted"]) for summary in report["summaries"]],
        )


def findings(report: Report) -> Iterator[str]:
    plain, limit = report["bandwidth"].values()
    if plain:
        share = f", {plain / limit:.0%} of the {limit / 1e9:.1f} GB/s limit" if limit else ""
        yield f"Plain decoding reads weights at {plain / 1e9:.1f} GB/s{share}."
    if costs := report["costs"]:
        one = costs["pass_seconds"]["1"]
        ratios = [f"{rows}: {cost / one:.2f}" for rows, cost in costs["pass_seconds"].items()]
        yield (
            f"A pass of 1 row takes {one * 1000:.1f} ms after {costs['context']} tokens; by rows, "
            f"{', '.join(ratios)}. A draft token costs c = {costs['c']:.3f}."
        )
    peak, weights, cache = report["memory"].values()
    if weights and report["machine"]["device"] == "cpu":
        yield (
            f"Peak memory is {format_bytes(peak)}: {(peak - cache) / weights:.2f}× the "
            f"{format_bytes(weights)} of weights, plus {format_bytes(cache)} of cache."
        )
    yield f"Loading took {report['load_seconds']:.1f} s."
    if looping := report["summaries"][0]["looping"]:
        yield f"Answers that end in a loop ({looping['prompts']}) count only under (looping)."
    if not report["complete"]:
        yield "The run was cut short, so some figures are missing."
    if report["lossy"]:
        yield f"LOSSY: lenience {report['settings']['lenience']:g} changes the distribution."
    if not report["comparable"]:
        yield "The texts are not comparable under this rule, so speed-ups are by time per token."


def _speed(name: str, group: Report) -> list[str]:
    rates = [_number(group[side]["tokens_per_second"], ".1f") for side in ("plain", "speculative")]
    speedups = _interval(group["decoding"]), _interval(group["end_to_end"])
    return [name, str(group["prompts"]), *rates, *speedups, _same(group)]


def _waiting(name: str, group: Report) -> list[str]:
    return [name] + [
        " / ".join(_number(group[side][key], ".0f", 1000) for side in ("plain", "speculative"))
        for key in ("first_token_seconds", "median_gap_seconds", "p99_gap_seconds")
    ]


def _reading(group: Report, limit: float | None) -> list[str]:
    rate = group["plain_bytes_per_second"]
    return [_number(rate, ".1f", 1e-9), _number(rate / limit if rate and limit else None, ".0%")]


def _drafts(name: str, group: Report) -> list[str]:
    shares = group["acceptance_by_position"][:POSITIONS_SHOWN]
    by_position = " ".join(f"{100 * share:3.0f}" for share in shares).ljust(4 * POSITIONS_SHOWN - 1)
    return [name, _number(group["tokens_per_pass"]), _number(group["rows_per_token"]), by_position]


def _swept(summary: Report, predicted: Report | None) -> list[str]:
    by_length = {item["length"]: item for item in predicted["lengths"]} if predicted else {}
    expected, group = by_length.get(summary["draft_length"], {}), summary["all"]
    return [
        _length(summary),
        _interval(group["decoding"]),
        _number(expected.get("speedup")),
        _number(expected.get("formula")),
        _number(group["tokens_per_pass"]),
        _same(group),
    ]


def _length(summary: Report) -> str:
    return "adaptive" if summary["draft_length"] is None else str(summary["draft_length"])


def _same(group: Report) -> str:
    return {True: "yes", False: "NO", None: "n/a"}[group["identical"]]


def _interval(estimate: Report | None) -> str:
    if estimate is None:
        return "-"
    spread = "" if estimate["low"] is None else f" {estimate['low']:.2f}-{estimate['high']:.2f}"
    return f"{estimate['value']:.2f}×{spread}"


def _number(value: float | None, form: str = ".2f", scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, form)
