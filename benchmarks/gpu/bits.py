"""Checks that the GPU gives the CPU's bits."""

import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu

import leadout
from benchmarks.gpu.findings import FAILED, NOT_MEASURED, PASSED, Finding
from benchmarks.gpu.models import SMALL_GPU_MEMORY, model_file
from benchmarks.gpu.speculation import simulated_drafter
from benchmarks.gpu.stages import Options
from leadout.kernels import Floats, open_cpu
from leadout.kernels.cuda import open_gpu
from leadout.loading.load import load_target
from leadout.logits import GREEDY, Truncation
from leadout.model import Model, abilities
from leadout.settings import MEGABYTE, LoadSettings
from tests.kernels import cases
from tests.kernels.reference import Reference
from tests.kernels.rig import Rig, first_difference, results_of
from tests.released import golden_models
from tests.support.rig import assert_mixed
from tests.support.tiny_heads import write_every_head
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5
from tests.support.watched_heads import LONG_PROMPT, Watch

Check = Callable[[], str | None]  # says what differs, if anything does

# A kernel's first launch, the recording of a graph and its replays take different paths. A race
# may also spare some runs.
REPEATS = 3


def machine(options: Options) -> Iterator[Finding]:
    """This module has imported all that the other jobs need, so a missing package shows here."""
    gpu = open_gpu(cpu := open_cpu())
    card, versions = gpu.driver.card, (cu.cuDriverGetVersion()[1], leadout.__version__)
    yield Finding("GPU", f"{card.name}, compute capability {card.capability / 10}")
    yield Finding("CPU", f"{cpu.threads} threads, {cpu.instruction_set}")
    yield Finding("Versions", "a driver for CUDA {}, leadout {}".format(*versions))
    results_of(cases.CASES["norms-45"], gpu)  # raises if kernels cannot be compiled or launched


def reference(options: Options, share: str, shares: str) -> Iterator[Finding]:
    cpu = open_cpu(1)
    gpu = open_gpu(cpu)

    def check(case, authority):
        expected = results_of(case, authority)
        return first_difference(results_of(case, gpu), expected)

    checks = {name: partial(check, case, Reference()) for name, case in cases.CASES.items()}
    checks["cache_pages"] = partial(check, cases.cache_pages, cpu)
    yield from _run("Cases", checks, options, int(share), int(shares))


def golden(options: Options, share: str, shares: str) -> Iterator[Finding]:
    checks = {
        f"{name} in {key}": partial(_golden_difference, name, key)
        for name, formats in golden_models.CASES.items()
        for key in formats
    }
    yield from _run("Tiny models", checks, options, int(share), int(shares))


def tokens(options: Options) -> Iterator[Finding]:
    """The choice of tokens, at a real vocabulary's size and with many ties."""
    if not find_spec("pytest"):
        yield Finding("Choices of tokens", "these cases need pytest", NOT_MEASURED)
        return
    from tests.kernels.cuda.test_ranking import CUTS, both, rows_of

    gpu = open_gpu(open_cpu(1))

    def check(cut: Truncation, size: int, count: int) -> str | None:
        sides = both(gpu, rows_of(size, count), 1, cut)
        ours, theirs = ([ids for ids, _ in side] for side in sides)
        wrong = [row for row in range(count) if ours[row] != theirs[row]]
        return f"{len(wrong)} of {count} tokens differ, first in row {wrong[0]}" if wrong else None

    checks = {
        f"{cut} over {size} tokens": partial(check, cut, size, count)
        for size, count in ((37, 12), (300, 1500), (2500, 500), (151_936, 200))
        for cut in (*CUTS, GREEDY)
    }
    yield from _run("Choices of tokens", checks, options, 0, 1)


def heads(options: Options) -> Iterator[Finding]:
    def check(model: Path, draft: Path | str) -> str | None:
        seen = []
        for device in ("cpu", "cuda"):
            watch = Watch(model, draft, device=device)
            assert_mixed(watch.same(LONG_PROMPT[: 30 if options.small else None], draft_length=3))
            seen.append([("the drafts' logits", np.stack([s.logits for s in watch.head.seen]))])
        return first_difference(seen[1], seen[0]) or _queued_difference(model, draft)

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        targets = write_qwen3_5(root / "qwen"), write_gemma4(root / "gemma")
        pairs = write_every_head(root, write_llama(root / "deep", num_hidden_layers=8), *targets)
        checks = {kind: partial(check, *pair) for kind, pair in pairs.items()}
        yield from _run("Kinds of head", checks, options, 0, 1)


def logits(options: Options, name: str, context: str, split: str = "") -> Iterator[Finding]:
    file, length = model_file(name, options.small, Path(options.work)), int(context)
    length, widths = (min(length, 33), (1, 3)) if options.small else (length, (1, 8, 16, 33, 64))
    expected = _passes(load_target(file, LoadSettings(device="cpu"))[0].model, length, widths)
    if not all(np.isfinite(values).all() for _, values in expected):
        raise ValueError("the random weights overflow")
    loading = LoadSettings(device="cuda")
    if split:  # room for the activations, and for three quarters of the file
        cap = SMALL_GPU_MEMORY if options.small else 768 + file.stat().st_size * 3 // 4 // MEGABYTE
        loading = LoadSettings(device="cuda", gpu_memory=cap, context=length + 512)
    model = load_target(file, loading, draft=None)[0].model
    assert model.is_split == bool(split)
    what = f"{name}: logits that differ from the CPU's, after {length:,} tokens"
    for _ in range(REPEATS):
        if difference := first_difference(_passes(model, length, widths), expected):
            yield Finding(what, difference, FAILED, "0")
            return
    yield Finding(what, f"0 of {REPEATS * sum(each.size for _, each in expected):,}", PASSED, "0")


def _run(
    what: str, checks: Mapping[str, Check], options: Options, share: int, shares: int
) -> Iterator[Finding]:
    """Neighbors go to the same share, since they mostly need the same kernels."""
    names = [*checks][len(checks) * share // shares : len(checks) * (share + 1) // shares]
    for name in names[:1] if options.small else names:
        print(name, flush=True)  # so that the log shows which one hung or crashed
        try:
            difference = checks[name]()
        except Exception as error:
            traceback.print_exc()
            difference = f"{type(error).__name__}: {error}"
        yield Finding(name, difference, FAILED) if difference else Finding(what, "same", PASSED)


def _golden_difference(name: str, key: str) -> str | None:
    drafter = simulated_drafter(acceptance=0.6)
    with tempfile.TemporaryDirectory() as folder:
        model, settings = golden_models.CASES[name][key](Path(folder))
        llm = leadout.load(model, drafter, device="cuda", threads=1, **settings)
        for run, bits in golden_models.recorded(name)[key].items():
            drafter.answer = [*map(int, bits.split()[1:])]
            for way in ({"speculate": False}, {"draft_length": 3}):
                out = golden_models.generate(llm, run, **way)
                if golden_models.bits_of(out) != bits:
                    return f"the {run} run with {way} gave {golden_models.bits_of(out)}, not {bits}"
            if not 0 < out.stats.accepted < out.stats.drafted:
                return f"the {run} run did not both accept and reject drafts"
            # A processor makes the host choose the tokens, which the GPU otherwise does.
            sampling = golden_models.RUNS[run] | {"max_tokens": 16, "draft_length": 3, "seed": 7}
            on_gpu = llm.generate(golden_models.PROMPT, **sampling).token_ids
            on_host = llm.generate(
                golden_models.PROMPT, logits_processors=[lambda _, logits: logits], **sampling
            ).token_ids
            if on_gpu != on_host:
                return f"in the {run} run, the GPU chose {on_gpu} and the host {on_host}"
    return None


def _queued_difference(model: Path, draft: Path | str) -> str | None:
    """Watching a head makes the host wait for it, so this runs it as a user would."""
    prompt, settings = LONG_PROMPT[:20], {"max_tokens": 12, "temperature": 0.8, "seed": 1}
    settings |= {"presence_penalty": 0.5, "ignore_eos": True}
    target, loader = load_target(model, LoadSettings(device="cuda"), draft=draft)
    drafts = loader.load(draft)
    head = simulated_drafter(0.7, drafts.drafters[-1])
    head.answer = leadout.load(model, "lookup", device="cpu").generate(prompt, **settings).token_ids
    llm = leadout.LLM(target, replace(drafts, drafters=[*drafts.drafters[:-1], head]))
    for length in (3, None):
        if (ids := llm.generate(prompt, draft_length=length, **settings).token_ids) != head.answer:
            return f"with queued drafts, the GPU wrote {ids} and the CPU {head.answer}"
    return None


def _passes(model: Model, length: int, widths: tuple[int, ...]) -> list[tuple[str, Floats]]:
    """The logits of a prefill, of trees of each width, and of a batch. Each device prefills in
    chunks of its own size."""
    rig, cache, results = Rig(None), model.new_cache(()), []
    text = rig.random.integers(model.vocab_size, size=length).tolist()
    for start in range(0, length, chunk := abilities(model).prefill_rows):
        tokens = text[start : start + chunk]
        cache.commit(end := start + len(tokens))
        span = leadout.Span(cache, tokens, range(start - 1, end - 1), int(end == length))
        last = model.forward([span])
    results.append(("the prefill", last.copy()))
    for rows in (*widths, *widths):
        cache.commit(len(cache) + 1)
        tree = rig.tree(cache, rows)
        results.append((f"a tree of {rows} rows", model.forward([tree]).copy()))
        cases.accept(cache, tree)
    batch = rig.tree(cache.fork(), 5), rig.chain(cache, 1), rig.chain(model.new_cache(()), 9, 2)
    return [*results, ("a batch", model.forward(batch).copy())]
