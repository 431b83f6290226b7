"""What a pass and a step cost on a GPU, beside transformers, with random weights in the shapes of
Llama 3.1 8B and Llama 3.2 1B. They need 20 GB. `--tiny --device cpu` only shows that it runs."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import transformers

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report, progress
from benchmarks.peers.transformers_peer import FirstTokenClock
from leadout import LLM
from leadout.backends.torch.model import TorchModel
from leadout.backends.torch.passes import Caller
from leadout.backends.torch.static_model import StaticModel, static_model
from leadout.engine.inputs import Target
from leadout.model import Span
from leadout.sampling.token_rules import TokenRules
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import Drafts
from leadout.text import Tokenizer
from tests.tiny_tokenizer import write_tokenizer

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
SHAPES = MappingProxyType(
    {"target": (128256, 4096, 14336, 32, 128), "draft": (128256, 2048, 8192, 16, 64)}
)
TINY_SHAPES = MappingProxyType({"target": (512, 64, 128, 2, 4), "draft": (512, 32, 64, 1, 4)})
WARM_UP = 3  # a shape is recorded the second time that it is met


def random_model(shape: Sequence[int], device: torch.device) -> StaticModel:
    config = transformers.AutoConfig.for_model(
        "llama",
        **dict(zip(KEYS, shape, strict=True)),
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        eos_token_id=None,
    )
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    with device:
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    if (model := static_model(TorchModel(module.eval()))) is None:
        raise SystemExit("the model took no static cache, so there is nothing to measure")
    return model


def queued_seconds(one_pass: Callable[[], object], device: torch.device, count: int) -> float:
    """Per pass, when they follow one another with no wait between them."""
    for passes in (WARM_UP, count):
        start = time.perf_counter()
        for _ in range(passes):
            one_pass()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / count


@torch.inference_mode()
def pass_seconds(model: StaticModel, prompt: list[int], rows: int, count: int) -> dict[str, float]:
    device, length, tokens = model.passes.device, len(prompt), [7] * rows
    cache = model.new_cache(())
    model.forward([Span(cache, prompt, range(-1, length - 1), 0)])
    name = str(Caller(model.module).cache_name)
    ids = torch.tensor([tokens], device=device)
    theirs = model.module(torch.tensor([prompt], device=device), logits_to_keep=1)[name]

    def our_pass() -> None:
        model.passes.queue([Span(cache, tokens, range(length - 1, length - 1 + rows), rows)])
        cache.keep(length)

    def their_pass() -> None:
        model.module(ids, **{name: theirs})
        theirs.crop(-rows)

    sides = {"leadout": our_pass, "transformers": their_pass}
    trials = [
        {side: queued_seconds(run, device, count) for side, run in sides.items()} for _ in range(3)
    ]
    return {side: statistics.median(trial[side] for trial in trials) for side in sides}


def our_steps(llm: LLM, prompt: list[int], steps: int, drafts: int, heat: float) -> list[float]:
    """When each step ended."""
    stream = llm.generate(prompt, draft_length=drafts, temperature=heat, seed=0, stream=True)
    times = [time.perf_counter() for _ in itertools.islice(stream, steps + 1)]
    stream.close()
    return times


def their_steps(
    target: Any, draft: Any, prompt: list[int], steps: int, drafts: int, heat: float
) -> list[float]:
    clock, ids = FirstTokenClock(), torch.tensor([prompt], device=target.device)
    draft.generation_config.update(
        num_assistant_tokens=drafts,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0,
    )

    def enough(*_: object, **__: object) -> torch.Tensor:
        return torch.tensor([len(clock.times) > steps + 1], device=target.device)

    target.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=(steps + 2) * (drafts + 1),
        streamer=clock,
        stopping_criteria=[enough],
        **({"do_sample": True, "temperature": heat, "top_k": 0} if heat else {}),
        **({"assistant_model": draft} if drafts else {}),
    )
    return clock.times[1:-1]


def as_llm(target: StaticModel, draft: StaticModel) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), target.vocab_size)
        tokenizer = Tokenizer.from_folder(Path(folder))
    drafts = Drafts([ModelDrafter(draft)], "random")
    return LLM(Target("random", target, tokenizer, TokenRules()), drafts)


def measure(arguments: argparse.Namespace, report: Report) -> None:
    device, steps = torch.device(arguments.device), arguments.steps
    torch.manual_seed(0)
    shapes = TINY_SHAPES if arguments.tiny else SHAPES
    target, draft = (random_model(shapes[name], device) for name in ("target", "draft"))
    prompt = torch.randint(target.vocab_size, (arguments.context,)).tolist()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)

    progress("passes")
    counts = sorted({*arguments.rows, 1, arguments.drafts + 1})
    costs = {("target", rows): pass_seconds(target, prompt, rows, steps) for rows in counts}
    costs["draft", 1] = pass_seconds(draft, prompt, 1, steps)
    report.table(
        "Milliseconds for a pass",
        [
            {"Model": model, "Rows": rows} | {side: f"{1e3 * s:.2f}" for side, s in sides.items()}
            for (model, rows), sides in costs.items()
        ],
        f"{name}, {target.weight_format}, after {len(prompt)} tokens. torch {torch.__version__}; "
        f"transformers {transformers.__version__}, uncompiled and with its default cache. "
        f"leadout recorded {len(target.passes.graphs) + len(draft.passes.graphs)} graphs.",
    )

    progress("steps")
    writers = {
        "leadout": partial(our_steps, as_llm(target, draft)),
        "transformers": partial(their_steps, target.module, draft.module),
    }
    table = []
    for drafts, heat, side in itertools.product((0, arguments.drafts), (0, 0.8), writers):
        writers[side](prompt, WARM_UP + 1, drafts, heat)
        times = writers[side](prompt, steps, drafts, heat)
        step = statistics.median(end - start for start, end in itertools.pairwise(times))
        passes = costs["target", drafts + 1][side] + drafts * costs["draft", 1][side]
        table.append(
            {"Drafts": drafts, "Temperature": heat, "Loop": side}
            | {"Step": f"{1e3 * step:.2f}", "Its passes": f"{1e3 * passes:.2f}"}
            | {"Overhead": f"{1 - passes / step:.0%}"}
        )
    report.table(
        "Milliseconds for a step",
        table,
        "Overhead is the share of the median step that is not that side's own passes. With random "
        "weights the share of drafts accepted means nothing, so no speed-up is given.",
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda")
    add("--tiny", action="store_true", help="shapes that any machine can run")
    add("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32], help="of the target's passes")
    add("--drafts", type=int, default=4, help="in a speculative step")
    add("--context", type=int, default=520, help="tokens before those that are timed")
    add("--steps", type=int, default=40, help="timed for each figure")
    add("--json", type=Path, default=DEFAULT_WORK / "gpu.json")
    arguments = parser.parse_args(argv)
    if min(*arguments.rows, arguments.drafts, arguments.context, arguments.steps) < 1:
        parser.error("every count must be at least 1")
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --tiny --device cpu tries the script without one")
    measure(arguments, Report(arguments.json, vars(arguments)))


if __name__ == "__main__":
    main()
