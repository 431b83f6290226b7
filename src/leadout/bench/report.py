"""A benchmark's figures as plain data: the JSON file, and what the tables and the page show."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from leadout import __version__
from leadout.bench.acceptance import acceptance
from leadout.bench.benchmark import Benchmark, Result
from leadout.bench.prompts import label
from leadout.bench.replay import predict
from leadout.bench.runs import Pair, Run, messages, same_text_expected
from leadout.bench.summary import Estimate, mean_speedup, speedup
from leadout.kernels.cpu import instruction_set
from leadout.machine import cpu_name
from leadout.model import abilities, describe
from leadout.settings import Settings

Report = dict[str, Any]

FORMAT, VERSION = "leadout-bench", 1


def build_report(bench: Benchmark, *, planned: int, load_seconds: float, threads: int) -> Report:
    """`planned` is the number of prompts in a complete run."""
    model, results = describe(bench.target.model), bench.results
    backend = model.backend
    return {
        "format": FORMAT,
        "version": VERSION,
        "leadout": __version__,
        "complete": len(results) == planned and bench.costs is not None,
        "planned_prompts": planned,
        "model": bench.target.name,
        "weights": model.weight_format,
        "backend": backend,
        "draft": bench.drafts.description,
        "settings": {**_settings(bench.settings), "raw": bench.raw},
        "lossy": bench.settings.lossy,
        "comparable": same_text_expected(bench.settings),
        "machine": {
            "cpu": cpu_name(),
            "kernels": instruction_set() if backend == "native" else None,
            "device": model.device,
            "threads": threads,
        },
        "load_seconds": load_seconds,
        "memory": {
            "peak_bytes": bench.peak_bytes,
            "weight_bytes": model.weight_bytes + bench.drafts.weight_bytes,
            "cache_bytes": _cache_bytes(bench),
        },
        "bandwidth": {
            "plain_bytes_per_second": _read_rate(bench, [*map(_plain, results)]),
            "limit_bytes_per_second": bench.bandwidth,
        },
        "costs": bench.costs
        and {
            "context": bench.costs.context,
            "pass_seconds": {str(rows): cost for rows, cost in bench.costs.pass_seconds.items()},
            "c": bench.costs.c(),
        },
        "predicted": _predicted(bench),
        "summaries": [_summary(bench, length) for length in bench.lengths],
        "prompts": [_prompt(result, same_text_expected(bench.settings)) for result in results],
    }


def _settings(settings: Settings) -> Report:
    values = {item.name: getattr(settings, item.name) for item in fields(Settings)}
    del values["logits_processors"]
    values["rule"] = getattr(settings.rule, "__name__", str(settings.rule))
    values["logit_bias"] = {str(token): str(bias) for token, bias in settings.logit_bias.items()}
    return values


def _plain(result: Result) -> Run:
    return next(iter(result.pairs.values())).plain


def _read_rate(bench: Benchmark, plain: Sequence[Run]) -> float | None:
    """Weight bytes per second: plain decoding reads a pass's weights for each token."""
    rate, size = _side(plain)["tokens_per_second"], describe(bench.target.model).pass_bytes
    return rate * size if rate and size else None


def _cache_bytes(bench: Benchmark) -> int:
    runs = map(_plain, bench.results)
    tokens = max((run.prompt_tokens + len(run.token_ids) for run in runs), default=0)
    drafters = sum(drafter.cache_bytes(tokens) for drafter in bench.drafts.drafters)
    return abilities(bench.target.model).cache_bytes(tokens) + drafters


def _predicted(bench: Benchmark) -> Report | None:
    costs = bench.costs
    traces = [result.trace for result in bench.results if result.trace and not result.looped]
    if costs is None or all(len(trace.accepted) < 2 for trace in traces):
        return None
    predictions = [
        predict(traces, rows - 1, costs.pass_seconds, costs.draft_seconds[0])
        for rows in costs.pass_seconds
    ]
    return {
        "acceptance": acceptance(traces),
        "lengths": [asdict(prediction) for prediction in predictions],
    }


def _summary(bench: Benchmark, length: int | None) -> Report:
    categories: dict[str | None, list[Pair]] = {}
    for result in bench.results:
        if not result.looped:
            categories.setdefault(result.prompt.category, []).append(result.pairs[length])
    looping = [result.pairs[length] for result in bench.results if result.looped]
    sound = [pair for pairs in categories.values() for pair in pairs]
    return {
        "draft_length": length,
        "categories": {name: _group(bench, pairs) for name, pairs in categories.items()},
        "all": _group(bench, sound) if sound else None,
        "looping": _group(bench, looping) if looping else None,
        "mean": {
            "decoding": _estimate(mean_speedup(categories.values())),
            "end_to_end": _estimate(mean_speedup(categories.values(), end_to_end=True)),
        },
    }


def _group(bench: Benchmark, pairs: Sequence[Pair]) -> Report:
    comparable = same_text_expected(bench.settings)
    steps = [chunk for pair in pairs for chunk in pair.speculative.chunks[1:]]
    tokens = sum(len(step.token_ids) for step in steps)
    # A step gets as far as the first draft that it rejects.
    judged = [step.accepted + bool(step.rejected_ids) for step in steps]
    return {
        "prompts": len(pairs),
        "identical": all(pair.first_difference is None for pair in pairs) if comparable else None,
        "decoding": _estimate(speedup(pairs)),
        "end_to_end": _estimate(speedup(pairs, end_to_end=True)),
        "plain": _side([pair.plain for pair in pairs]),
        "speculative": _side([pair.speculative for pair in pairs]),
        "plain_bytes_per_second": _read_rate(bench, [pair.plain for pair in pairs]),
        "tokens_per_pass": tokens / len(steps) if steps else None,
        "rows_per_token": sum(step.drafted + 1 for step in steps) / tokens if steps else None,
        "acceptance_by_position": [
            sum(step.accepted > place for step in steps) / sum(count > place for count in judged)
            for place in range(max(judged, default=0))
        ],
    }


def _side(runs: Sequence[Run]) -> Report:
    gaps = [wait for run in runs for wait in run.waits[1:]]
    return {
        "tokens_per_second": sum(run.decode_tokens for run in runs) / sum(gaps) if gaps else None,
        "first_token_seconds": _percentile([run.first_token_seconds for run in runs], 50),
        "median_gap_seconds": _percentile(gaps, 50),
        "p99_gap_seconds": _percentile(gaps, 99),
    }


def _percentile(values: Sequence[float], share: int) -> float | None:
    return float(np.percentile(values, share)) if values else None


def _estimate(estimate: Estimate | None) -> Report | None:
    return None if estimate is None else asdict(estimate)


def _prompt(result: Result, comparable: bool) -> Report:
    return {
        "id": label(result.prompt),
        "category": result.prompt.category,
        "messages": messages(result.prompt),
        "looped": result.looped,
        "plain": _run(_plain(result)),
        "speculative": [
            {
                "draft_length": length,
                "first_difference": pair.first_difference if comparable else None,
                **_run(pair.speculative),
                "drafted": [chunk.drafted for chunk in pair.speculative.chunks],
                "accepted": [chunk.accepted for chunk in pair.speculative.chunks],
                "rejected_ids": [chunk.rejected_ids for chunk in pair.speculative.chunks],
            }
            for length, pair in result.pairs.items()
        ],
    }


def _run(run: Run) -> Report:
    return {
        "text": run.text,
        "finish_reason": run.finish_reason,
        "seed": run.seed,
        "prompt_tokens": run.prompt_tokens,
        "first_token_seconds": run.first_token_seconds,
        "decode_seconds": run.decode_seconds,
        "chunks": [chunk.token_ids for chunk in run.chunks],
        "waits": run.waits,
    }
