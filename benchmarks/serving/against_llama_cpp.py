"""The server beside llama.cpp, on one Q8_0 file.

llama-cpp-python's server only queues, so for a crowd llama.cpp is driven directly, with no HTTP.
Every side has the chat template's opening cached, and sees each prompt once.
"""

import argparse
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.peers.conversion import gguf_file
from benchmarks.peers.report import Report, progress
from benchmarks.serving.questions import Questions
from benchmarks.serving.servers import Body, Run, start_server
from leadout.cache.tokens import Tokens

Row = tuple[int, int, int]  # sequence, position, token


def beside_llama_cpp(arguments: argparse.Namespace, report: Report) -> bool:
    import llama_cpp

    file, questions = gguf_file(arguments.model, "Q8_0", arguments.work), Questions(arguments)
    bodies = questions.take(arguments.requests + arguments.sequences)
    single, crowd = bodies[: arguments.requests], bodies[arguments.requests :]
    flags = ["--model", file, "--draft", arguments.draft, "--threads", arguments.threads]
    with start_server("leadout", "serve", *flags) as server:
        server.run([questions.warm_up])
        ours = server.run(single), server.run(crowd, len(crowd))
    progress("llama.cpp")
    theirs = (
        [_served(file, questions, single, arguments.threads, on) for on in (False, True)],
        [_batched(file, questions, crowd, arguments.threads, on) for on in (False, True)],
    )
    rows = []
    peers = {"llama-cpp-python's server": 1, "batched decoding": len(crowd)}
    for (peer, clients), run, both in zip(peers.items(), ours, theirs, strict=True):
        best = max(both, key=lambda side: side.speed)
        rows.append(
            {
                "Clients": clients,
                "leadout, tokens/s": f"{run.speed:.1f}",
                "llama.cpp, tokens/s": f"{best.speed:.1f}",
                "Ratio": f"{run.speed / best.speed:.2f}×",
                "llama.cpp runs as": peer + ", flash attention" * (best is both[1]),
                "Tokens written": f"{run.tokens} and {best.tokens}",
                "Equal texts": f"{len(run.texts) - run.differences(best)} of {len(run.texts)}",
            }
        )
    note = (
        f"Greedy answers of up to {arguments.tokens} tokens on {arguments.threads} threads, end to "
        f"end. llama-cpp-python {llama_cpp.__version__} does not speculate, and takes the faster "
        "of its two kinds of attention. The engines round differently, so texts may part."
    )
    report.table(f"{Path(arguments.model).name} in Q8_0: beside llama.cpp", rows, note)
    return True


def _served(
    file: Path, questions: Questions, bodies: Sequence[Body], threads: int, flash: bool
) -> Run:
    flags = ["--model", file, "--n_threads", threads, "--n_threads_batch", threads]
    flags += ["--flash_attn", flash, "--logits_all", False, "--verbose", False]
    with start_server("llama_cpp.server", *flags) as started:
        server = replace(started, counts_end_token=False)
        server.run([{**questions.warm_up, "max_tokens": 4}])
        return server.run([{**body, "repeat_penalty": 1} for body in bodies])


def _batched(
    file: Path, questions: Questions, bodies: Sequence[Body], threads: int, flash: bool
) -> Run:
    """One pass for all the prompts, and then a token for each open sequence in every pass."""
    tokenizer, most = questions.tokenizer, bodies[0]["max_tokens"]
    prompts = [tokenizer.encode(body["prompt"]) for body in bodies]
    warm_up = tokenizer.encode(questions.warm_up["prompt"])
    opening = min(Tokens.of(prompt).shared_length(Tokens.of(warm_up)) for prompt in prompts)
    rows = [(n, at, token) for n, prompt in enumerate(prompts) for at, token in enumerate(prompt)]
    slots = len(prompts) * (max(map(len, prompts)) + most)
    with closing(_Sequences(file, len(prompts), slots, threads, flash)) as model:
        model.advance([row for row in rows if row[1] < opening])
        start = time.perf_counter()
        answers: list[list[int]] = [[] for _ in prompts]
        rows = [row for row in rows if row[1] >= opening]
        while rows:
            chosen, rows = model.advance(rows), []
            for n, token in chosen.items():
                if token != tokenizer.eos_id and len(answers[n]) + 1 < most:
                    rows.append((n, len(prompts[n]) + len(answers[n]), token))
                answers[n].append(token)
        seconds = time.perf_counter() - start
    return Run(tuple(map(tokenizer.decode, answers)), sum(map(len, answers)), seconds)


class _Sequences:
    """A llama.cpp context of several sequences, which its `Llama` class cannot make."""

    def __init__(self, file: Path, count: int, slots: int, threads: int, flash: bool) -> None:
        import llama_cpp
        from llama_cpp._internals import LlamaBatch, LlamaContext

        self._llama = llama_cpp.Llama(
            str(file), n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        settings = self._llama.context_params
        settings.n_seq_max, settings.n_ctx, settings.n_batch = count, slots, slots
        self._context = LlamaContext(model=self._llama._model, params=settings, verbose=False)
        self._batch = LlamaBatch(n_tokens=slots, embd=0, n_seq_max=1, verbose=False)

    def advance(self, rows: Sequence[Row]) -> dict[int, int]:
        """The greedy token after each sequence's last row."""
        batch = self._batch.batch
        batch.n_tokens = len(rows)
        last = {sequence: index for index, (sequence, _, _) in enumerate(rows)}
        for index, (sequence, position, token) in enumerate(rows):
            batch.token[index], batch.pos[index] = token, position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = index == last[sequence]
        self._context.decode(self._batch)
        shape = (self._llama.n_vocab(),)
        return {
            sequence: int(np.ctypeslib.as_array(self._context.get_logits_ith(at), shape).argmax())
            for sequence, at in last.items()
        }

    def close(self) -> None:
        self._context.close()
        self._llama.close()
