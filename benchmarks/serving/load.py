"""The server beside the library, and with speculation beside without.

The prefix cache is off and requests share no text, so an earlier answer cannot help a later one.
"""

import argparse
import time
from contextlib import AbstractContextManager
from pathlib import Path

import leadout
from benchmarks.peers.report import Report, progress
from benchmarks.serving.questions import Questions
from benchmarks.serving.servers import Body, Run, Server, start_server


def beside_the_library(arguments: argparse.Namespace, report: Report) -> bool:
    questions = Questions(arguments)
    llm = leadout.load(arguments.model, arguments.draft, threads=arguments.threads)

    def in_process(body: Body) -> Run:
        llm.clear_cache()
        start = time.perf_counter()
        answer = llm.generate(**body)
        return Run((answer.text,), len(answer.token_ids), time.perf_counter() - start)

    with _forgetful_server(arguments) as server:
        sides = {"library": in_process, "server": lambda b: server.run([{**b, "stream": True}])}
        runs = dict.fromkeys(sides, Run())
        for side in sides.values():
            side(questions.warm_up)
        for turn, body in enumerate(questions.take(arguments.requests)):
            for name in sorted(sides, reverse=bool(turn % 2)):
                runs[name] += sides[name](body)
    library, served = runs.values()
    row = {
        "Library, tokens/s": f"{library.speed:.1f}",
        "Server, tokens/s": f"{served.speed:.1f}",
        "Ratio": f"{served.speed / library.speed:.2f}×",
        "Answers that differ": served.differences(library),
    }
    note = f"{arguments.requests} greedy answers, streamed by the server. {_conditions(arguments)}"
    report.table(f"{Path(arguments.model).name}: one client beside the library", [row], note)
    return served.texts == library.texts


def in_a_crowd(arguments: argparse.Namespace, report: Report) -> bool:
    questions = Questions(arguments)
    bodies = [
        {**body, "seed": seed, "temperature": arguments.temperature * (seed % 2), "stream": True}
        for seed, body in enumerate(questions.take(max(arguments.requests, *arguments.clients)))
    ]
    runs: dict[int, dict[bool, Run]] = {}
    with _forgetful_server(arguments) as server:
        server.run([questions.warm_up])
        for turn, clients in enumerate(arguments.clients):
            progress(f"{clients} clients")
            chosen, runs[clients] = bodies[: max(arguments.requests, clients)], {}
            for speculate in sorted((False, True), reverse=bool(turn % 2)):
                asked = [{**body, "speculate": speculate} for body in chosen]
                runs[clients][speculate] = server.run(asked, clients)
        progress("each request alone")
        alone = runs[1][False] if 1 in runs else Run()
        if rest := bodies[len(alone.texts) :]:
            alone += server.run(rest)
    differing = {n: sum(run.differences(alone) for run in runs[n].values()) for n in runs}
    rows = [
        {
            "Clients": clients,
            "Plain, tokens/s": f"{sides[False].speed:.1f}",
            "Speculative, tokens/s": f"{sides[True].speed:.1f}",
            "Ratio": f"{sides[True].speed / sides[False].speed:.2f}×",
            "Answers unlike alone": f"{differing[clients]} of {2 * len(sides[True].texts)}",
        }
        for clients, sides in runs.items()
    ]
    note = (
        f"Every second request samples at temperature {arguments.temperature:g} with a seed, and "
        f"the rest are greedy. {_conditions(arguments)}"
    )
    report.table(f"{Path(arguments.model).name}: throughput by clients", rows, note)
    return not any(differing.values())


def _forgetful_server(arguments: argparse.Namespace) -> AbstractContextManager[Server]:
    model = ["--model", arguments.model, "--draft", arguments.draft, "--threads", arguments.threads]
    limits = ["--prefix-memory", 0, "--max-batch", max(arguments.clients)]
    return start_server("leadout", "serve", *model, *limits)


def _conditions(arguments: argparse.Namespace) -> str:
    return (
        f"Up to {arguments.tokens} tokens each, on {arguments.threads} threads, with the prefix "
        "cache off. Times are end to end, prefill included."
    )
