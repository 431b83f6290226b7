"""A transformers model on a GPU: a step is queued whole, and the host waits for it once."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor

from leadout.backends.base import BackendModel
from leadout.backends.torch.choosing import choose
from leadout.backends.torch.graphs import Capture, cuda_capture
from leadout.backends.torch.model import TorchModel, memory_errors
from leadout.backends.torch.orders import Chain, Chosen, Order, Outcome, Step
from leadout.backends.torch.runner import DeviceRunner
from leadout.backends.torch.static_cache import StaticCache
from leadout.backends.torch.static_passes import StaticPasses, stand_in
from leadout.backends.torch.traits import COARSE_ERROR, one_line
from leadout.kernels import Floats
from leadout.model import Span
from leadout.speculation.drafters.protocol import DeclaredDrafter
from leadout.speculation.planner.costs import RowCosts

log = logging.getLogger("leadout")


class StaticModel(BackendModel):
    backend = "torch"

    def __init__(self, general: TorchModel, capture: Capture | None) -> None:
        self.general = general
        self.module, self.device = general.module, general.device
        self.vocab_size, self.context_length = general.vocab_size, general.context_length
        self.weight_format, self.weight_bytes = general.weight_format, general.weight_bytes
        self.pass_bytes = general.pass_bytes
        self.cache_bytes_per_token = general.cache_bytes_per_token
        self.passes = StaticPasses(general.caller, general.traits.windows, capture)

    def runner(
        self, drafters: Sequence[DeclaredDrafter], costs: RowCosts, clock: Callable[[], float]
    ) -> DeviceRunner:
        return DeviceRunner(self, drafters, costs, clock)

    def for_heads(self) -> TorchModel:
        return self.general  # a recorded graph gives no hidden states

    def free_memory(self) -> int:
        return self.general.free_memory()

    def new_cache(self, source: Sequence[int]) -> StaticCache:
        return StaticCache(self.passes.pool)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Floats:
        with memory_errors(self.device):
            logits = torch.cat(self.passes.queue(spans)).float()
        return logits.cpu().numpy()

    @torch.inference_mode()
    def run(self, orders: Sequence[Order], draft: Self | None) -> Step:
        with memory_errors(self.device):
            return self._run(orders, draft)

    def _run(self, orders: Sequence[Order], draft: Self | None) -> Step:
        graphs = [model.passes.graphs for model in (self, draft) if model]
        setups = sum(each.setups for each in graphs)
        timer = _Timer(self.passes.device)
        chains = {index: order.chain for index, order in enumerate(orders) if order.chain}
        drafts, places = draft._draw(chains, self.vocab_size) if draft and chains else (None, {})
        timer.stop()

        spans = [_extended(order.span, places.get(i, ())) for i, order in enumerate(orders)]
        logits = self.passes.queue(spans, None if drafts is None else drafts[:, 0].long())
        results = {i: rows for i, rows in enumerate(logits) if orders[i].choices is None}
        if choosing := [i for i in range(len(orders)) if i not in results]:
            choices = [choice for i in choosing for choice in orders[i].choices or ()]
            chosen = choose(self.passes.graphs, torch.cat([logits[i] for i in choosing]), choices)
            results |= zip(choosing, chosen.split([len(logits[i]) for i in choosing]), strict=True)

        read = _read([*(results[i] for i in range(len(orders))), *([drafts] if places else [])])
        outcomes = [
            Outcome(
                _chosen(read[-1][places[i]]) if i in places else (),
                read[i] if order.choices is None else _chosen(read[i]),
            )
            for i, order in enumerate(orders)
        ]
        seconds = timer.seconds() if places else 0.0
        return Step(outcomes, seconds, setups == sum(each.setups for each in graphs))

    def _draw(
        self, chains: dict[int, Chain], vocab_size: int
    ) -> tuple[Tensor, dict[int, list[int]]]:
        """Queue a pass for each link. Returns all that is chosen, and each chain's rows of it."""
        spans = {index: chain.span for index, chain in chains.items()}
        places: dict[int, list[int]] = {index: [] for index in chains}
        chosen: list[Tensor] = []
        while spans:
            drawn = chosen[-1][:, 0].long() if chosen else None
            # Two models may pad one vocabulary differently.
            logits = torch.cat(self.passes.queue(list(spans.values()), drawn))[:, :vocab_size]
            choices = [chains[index].choices[len(chosen)] for index in spans]
            start = sum(map(len, chosen))
            chosen.append(choose(self.passes.graphs, logits, choices))
            following = {}
            for row, (index, span) in enumerate(spans.items()):
                places[index].append(start + row)
                if len(chosen) < len(chains[index].choices):
                    following[index] = _extended(Span(span.cache, (), (), 0), [row])
            spans = following
        return torch.cat(chosen), places


def _extended(span: Span, places: Sequence[int]) -> Span:
    """The span, followed by a chain of the tokens that were drawn at these places."""
    last = len(cast(StaticCache, span.cache)) + len(span.tokens) - 1
    return Span(
        span.cache,
        [*span.tokens, *map(stand_in, places)],
        [*span.parents, *range(last, last + len(places))],
        span.scored + len(places),
    )


def _read(tensors: Sequence[Any]) -> list[Floats]:
    """The step's one wait. A step that only reads prompts has nothing to wait for."""
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


def _chosen(rows: Floats) -> list[Chosen]:
    return [Chosen(int(token), scores) for token, *scores in rows.tolist()]


class _Timer:
    """Times queued work by the device's own clock where it has one."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._start = self._end = self._mark()

    def stop(self) -> None:
        self._end = self._mark()

    def seconds(self) -> float:
        """For after the host has waited."""
        if self._stream is None:
            return float(self._end - self._start)
        return float(self._start.elapsed_time(self._end)) / 1000

    def _mark(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))


def static_model(general: TorchModel, capture: Capture | None = None) -> StaticModel | None:
    """The same model with a static cache, or None and a note if it cannot take one."""
    module = general.module
    if not (reason := _obstacle(general)):
        if capture is None and module.device.type == "cuda":
            capture = cuda_capture(module.device)
        model = StaticModel(general, capture)
        if not (reason := _failed_probe(model)):
            return model
    name = type(module).__name__
    log.warning("%s runs more slowly, without a static cache, as %s", name, reason)
    return None


def _obstacle(general: TorchModel) -> str | None:
    module = general.module
    if general.has_encoder:
        return "it has an encoder"
    if not general.traits.trees:
        return "it does not score tokens by their positions and a mask alone"
    if len({parameter.device for parameter in module.parameters()}) > 1:
        return "it is spread over several devices"
    if any("dynamic" in str(getattr(part, "rope_type", "")) for part in module.modules()):
        return "its rotary embedding waits for the device in every pass"
    return None


@torch.inference_mode()
def _failed_probe(model: StaticModel) -> str | None:
    """Read a few tokens in two padded passes, past a dead branch, and compare with transformers."""
    tokens = [token % model.vocab_size for token in (11, 29, 5, 83, 47, 61, 19)]
    cache = model.new_cache(())
    try:
        model.forward([Span(cache, tokens[:3], [-1, 0, 1], 0)])
        logits = model.forward([Span(cache, [0, *tokens[3:]], [2, 2, 4, 5, 6], 4)])
        ids = torch.tensor([tokens], device=model.passes.device)
        output = model.module(input_ids=ids, use_cache=False, return_dict=True)
        expected = output.logits[0, 3:].float().cpu().numpy()
        is_close = (logits - expected).std() <= COARSE_ERROR * expected.std()
    except Exception as error:  # a model that cannot do this may fail in any way
        return f"a trial failed ({one_line(error)})"
    return None if is_close else "a trial gave other logits than its own pass"
