"""The speed of plain decoding, prefill and wide passes. The sides of a ratio take turns."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import numpy as np

from benchmarks.gpu.findings import MET, MISSED, NOT_MEASURED, Finding
from benchmarks.gpu.models import SMALL_GPU_MEMORY, model_file
from benchmarks.gpu.probes import copy_bandwidth
from benchmarks.gpu.stages import Options
from leadout import LLM, Completion
from leadout.bench.runs import alternate
from leadout.cache.cached_tokens import CachedTokens
from leadout.loading.load import load_target
from leadout.logits import Ranking
from leadout.model import Model, run_pass
from leadout.settings import MEGABYTE, LoadSettings

Side = Callable[[], float]

CONTEXT, TOKENS = 512, 128  # before an answer, and in it
# In megabytes: the card of the split, and what llama.cpp is taken to need beside its weights.
CARD, PEER_BUFFERS = 8000, 768


class Subject:
    """One of the random models, loaded on the GPU with no drafter."""

    def __init__(self, options: Options, name: str, **loading: Any) -> None:
        self.options, self.file = options, model_file(name, options.small, Path(options.work))
        settings = LoadSettings(device="cuda", **loading)
        self.target, self.loader = load_target(self.file, settings, draft=None)
        self.model, self.plain = self.target.model, LLM(self.target, self.loader.load(None))

    def scaled(self, tokens: int) -> int:
        return min(tokens // 32, 40) if self.options.small else tokens

    def prompt(self, tokens: int) -> list[int]:
        size = self.scaled(tokens)
        return np.random.default_rng(size).integers(self.model.vocab_size, size=size).tolist()

    def answer(self, llm: LLM, context: int, tokens: int = TOKENS, **settings: Any) -> Completion:
        """The prefill gives the first token, so one more is asked for."""
        count = 1 + self.scaled(tokens)
        return llm.generate(self.prompt(context), max_tokens=count, ignore_eos=True, **settings)

    def decode_rate(self, context: int) -> float:
        return rate_of(self.answer(self.plain, context))

    def prefill_rate(self, tokens: int) -> float:
        self.plain.clear_cache()
        prompt, start = self.prompt(tokens), time.perf_counter()
        self.plain.generate(prompt, max_tokens=1)
        return len(prompt) / (time.perf_counter() - start)

    def llama_cpp(self, *more: object, depth: int = 0, prefill: int = 0, decode: int = 0) -> Side:
        """Its tokens a second, with the better of its two kinds of attention. llama-bench feeds
        random tokens, so unlike ours its times leave out the choice of tokens and the text."""
        flags = ["-m", self.file, "-ngl", 999, "-fa", "0,1", "-r", 2, "-o", "json", *more]
        for flag, tokens in (("-d", depth), ("-p", prefill), ("-n", decode)):
            flags += [flag, self.scaled(tokens)]
        if prefill:  # its default, and the whole prompt at once
            flags += ["-ub", f"512,{prefill}"]
        return partial(llama_bench, self.options.llama_bench, [*map(str, flags)])


class NoPeerError(Exception):
    pass


class Rounds:
    """Each side's figure in each round. A peer that does not run is left out, with its reason."""

    def __init__(self, sides: Mapping[str, Side], count: int) -> None:
        self.figures: dict[str, list[float]] = {name: [] for name in sides}
        self.absent: dict[str, str] = {}
        for turn in range(1 + count):
            alternate([partial(self._take, *side) for side in sides.items()], turn)
        for figures in self.figures.values():
            del figures[:1]  # the first round compiles kernels and records graphs

    def _take(self, name: str, side: Side) -> None:
        try:
            if name not in self.absent:
                self.figures[name].append(side())
        except NoPeerError as error:
            self.absent[name] = str(error)

    def figure(self, what: str, name: str, form: str = "{:,.0f} tok/s") -> Finding:
        if name in self.absent:
            return Finding(what, self.absent[name], NOT_MEASURED)
        return Finding(what, _spread(self.figures[name], form), is_timed=True)

    def ratio(self, what: str, over: str, under: str, **target: Any) -> Finding:
        if under in self.absent:
            return Finding(what, f"{under} did not run", NOT_MEASURED)
        pairs = zip(self.figures[over], self.figures[under], strict=True)
        return judged(what, [a / b for a, b in pairs], **target)


def judged(
    what: str,
    figures: Sequence[float],
    least: float | None = None,
    most: float | None = None,
    form: str = "{:.2f}×",
) -> Finding:
    verdict = target = ""
    if least is not None:
        verdict, target = MET if median(figures) >= least else MISSED, form.format(least)
    if most is not None:
        verdict, target = MET if median(figures) <= most else MISSED, f"{form.format(most)} at most"
    return Finding(what, _spread(figures, form), verdict, target, is_timed=True)


def rate_of(out: Completion) -> float:
    return (len(out.token_ids) - 1) / out.stats.decode_seconds


def decode(options: Options, name: str) -> Iterator[Finding]:
    subject = Subject(options, name)
    for context, least in ((CONTEXT, 1.2), (16000, 1)):
        ours = partial(subject.decode_rate, context)
        theirs = subject.llama_cpp(depth=context, decode=TOKENS)
        what = f"{name}: plain decoding after {context:,} tokens"
        yield from _beside_llama_cpp(what, ours, theirs, least, options)


def prefill(options: Options, name: str) -> Iterator[Finding]:
    subject = Subject(options, name)
    ours, theirs = partial(subject.prefill_rate, 2048), subject.llama_cpp(prefill=2048)
    yield from _beside_llama_cpp(f"{name}: prefill of 2,048 tokens", ours, theirs, 0.8, options)


def split(options: Options, name: str, part: str) -> Iterator[Finding]:
    cap, context = (SMALL_GPU_MEMORY, 128) if options.small else (CARD, 4096 + TOKENS)
    subject = Subject(options, name, gpu_memory=cap, context=context)
    assert subject.model.is_split
    flags = "-ncmoe", _expert_layers_on_cpu(subject.file, (CARD - PEER_BUFFERS) * MEGABYTE)
    if part == "decode":
        what, ours = "plain decoding", partial(subject.decode_rate, CONTEXT)
        theirs = subject.llama_cpp(*flags, depth=CONTEXT, decode=TOKENS)
    else:
        what, ours = "prefill of 4,096 tokens", partial(subject.prefill_rate, 4096)
        theirs = subject.llama_cpp(*flags, prefill=4096)
    yield Finding("llama.cpp's split", "{} {}".format(*flags))
    yield from _beside_llama_cpp(f"{name} on 8 GB: {what}", ours, theirs, 1.2, options)


def _expert_layers_on_cpu(file: Path, room: int) -> int:
    """The fewest that leave llama.cpp's other weights within `room` bytes. It has no cap of its
    own, and keeps the embeddings on the CPU."""
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors}
    held, layers = sum(sizes.values()) - sizes["token_embd.weight"], 0
    while held > room:
        held -= sum(n for name, n in sizes.items() if f"blk.{layers}." in name and "_exps" in name)
        layers += 1
    return layers


def rows(options: Options, name: str) -> Iterator[Finding]:
    subject, limits = Subject(options, name), {1: None, 8: 1.15, 16: 1.4, 32: None, 64: None}
    cache, text = CachedTokens(subject.model, ()), subject.prompt(CONTEXT)
    while cache.missing(text):
        subject.model.forward([cache.prefill(text)])
    sides = {str(count): partial(_pass_ms, subject.model, cache, text, count) for count in limits}
    rounds = Rounds(sides, options.rounds if options.small else 20 * options.rounds)
    yield rounds.figure(f"{name}: a pass of 1 row, after {CONTEXT} tokens", "1", "{:.2f} ms")
    for count, most in [*limits.items()][1:]:
        yield rounds.ratio(f"A pass of {count} rows over that", str(count), "1", most=most)


def bandwidth(options: Options, name: str) -> Iterator[Finding]:
    subject, size = Subject(options, name), 1 << (16 if options.small else 29)
    sides = {
        "weights": lambda: subject.decode_rate(CONTEXT) * subject.model.pass_bytes / 1e9,
        "memory": lambda: copy_bandwidth(subject.model.kernels.driver, size) / 1e9,
    }
    rounds = Rounds(sides, options.rounds)
    yield rounds.figure(f"{name}: weights read in plain decoding", "weights", "{:,.0f} GB/s")
    yield rounds.figure("The GPU's bandwidth, by copies", "memory", "{:,.0f} GB/s")
    yield rounds.ratio("Decoding over the bandwidth", *sides, least=0.65, form="{:.0%}")


def _beside_llama_cpp(
    what: str, ours: Side, theirs: Side, least: float, options: Options
) -> Iterator[Finding]:
    rounds = Rounds({"leadout": ours, "llama.cpp": theirs}, options.rounds)
    yield rounds.figure(what, "leadout")
    yield rounds.figure(f"{what}, by llama.cpp", "llama.cpp")
    yield rounds.ratio(f"{what}, over llama.cpp's", "leadout", "llama.cpp", least=least)


def _pass_ms(model: Model, cache: CachedTokens, text: Sequence[int], count: int) -> float:
    """With the greedy choice for each row, as in a step."""
    span, own = cache.score(text, [tuple(range(3, 3 + depth)) for depth in range(count)])
    assert len(span.tokens) == count
    start = time.perf_counter()
    run_pass(model, [span]).rank([Ranking(own, 1)])[0][0]
    return 1000 * (time.perf_counter() - start)


def llama_bench(program: str | None, flags: Sequence[str]) -> float:
    if not (program := shutil.which(program or "llama-bench")):
        raise NoPeerError("there is no llama-bench; name a CUDA build's with --llama-bench")
    done = subprocess.run([program, *flags], capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stderr)
        raise NoPeerError(f"llama-bench failed: {done.stderr.strip()[-200:]}")
    runs = json.loads(done.stdout)
    if not all("CUDA" in run.get("backends", "") for run in runs):
        raise NoPeerError(f"{program} did not run on CUDA")
    print(done.stdout)  # the log keeps its build and its settings
    return max(run["avg_ts"] for run in runs)


def _spread(figures: Sequence[float], form: str) -> str:
    low, middle, high = (form.format(each(figures)) for each in (min, median, max))
    return f"{middle} ({low} to {high})"
