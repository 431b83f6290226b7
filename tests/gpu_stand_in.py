"""The CPU in a GPU's place: graphs that replay as CUDA's do, and a count of the host's waits."""

from dataclasses import replace

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from leadout import LLM
from leadout.backends.torch.model import TorchModel
from leadout.backends.torch.static_model import StaticModel
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.speculation.drafters.lookup import LookupDrafter
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import Drafts, UserDrafter
from tests.engine.rig import Clock, Rig

READS = {
    "cpu",
    "numpy",
    "tolist",
    "item",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
# A tensor made from Python's values would be a copy from the host, which a graph cannot hold.
UNRECORDABLE = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU. What `.cpu()` gave may be read for nothing."""

    def __init__(self):
        super().__init__()
        self.count, self._copies = 0, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name in READS and args[0].numel():
            storage = args[0].untyped_storage().data_ptr()
            self.count += all(storage != c.untyped_storage().data_ptr() for c in self._copies)
            if name == "cpu":
                self._copies.append(result := result.clone())
        return result


class RecordedGraph(TorchDispatchMode):
    """Runs the same operators on the same memory again, and no Python of the function's."""

    def __init__(self, function):
        super().__init__()
        self._calls, self.replays = [], 0
        with HostReads() as reads, self:
            self.output = function()
        if reads.count:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.output.fill_(torch.nan)  # recording computes nothing

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        by_mask = name == "index" and any(x is not None and x.dtype == torch.bool for x in args[1])
        if name in UNRECORDABLE or by_mask:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        self._calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        fresh = {}

        def now(value):
            return fresh.get(id(value), value) if isinstance(value, torch.Tensor) else value

        for operator, args, kwargs, recorded in self._calls:
            args = [tree_map(now, x) if isinstance(x, list | tuple) else now(x) for x in args]
            result = operator(*args, **{name: now(x) for name, x in kwargs.items()})
            if isinstance(result, torch.Tensor):
                fresh[id(recorded)] = result
            else:
                fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(result), strict=True))
        self.output.copy_(fresh[id(self.output)])


class Recorder:
    """Stands in for `cuda_capture`."""

    def __init__(self):
        self.graphs = []

    def __call__(self, function, earlier):
        self.graphs.append(graph := RecordedGraph(function))
        return graph, graph.output

    @property
    def replays(self):
        return sum(graph.replays for graph in self.graphs)


def open_module(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


class ClockedModel(StaticModel):
    """Only its passes move the clock, so that the planner always does the same."""

    def __init__(self, module, clock, seconds):
        self.recorder, self._clock, self.seconds = Recorder(), clock, seconds
        super().__init__(TorchModel(module), self.recorder)
        self.orders = []  # of each step

    def forward(self, spans):
        self._clock.now += self.seconds
        return super().forward(spans)

    def run(self, orders, draft):
        self.orders.append(orders)
        links = [len(order.chain.choices) for order in orders if order.chain]
        rows = sum(links) + sum(len(order.span.tokens) for order in orders)
        drafting = max(links) * draft.seconds if links else 0.0
        self._clock.now += drafting + self.seconds * (1 + 0.01 * rows)
        return replace(super().run(orders, draft), draft_seconds=drafting)


class DeviceRig(Rig):
    """`Rig`, with both models run as on a GPU."""

    def __init__(self, folder, draft_folder, draft_seconds=0.05, first=None):
        clock = Clock()
        target, _ = load_target(folder, LoadSettings(threads=1))
        self.target = ClockedModel(open_module(folder), clock, 1.0)
        self.drafter = ClockedModel(open_module(draft_folder), clock, draft_seconds)
        drafts = Drafts(
            [UserDrafter(first) if first else LookupDrafter(), ModelDrafter(self.drafter)],
            "on the device",
        )
        LLM.__init__(self, replace(target, model=self.target), drafts, clock)
