"""The pieces that architectures share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from leadout.backends.native.config import Config
from leadout.backends.native.weights import Weights
from leadout.kernels import Activation, Graph, LayerState, Linear, Matrix, Norm, Value

MAX_LAYERS = 4096
ACTIVATIONS = MappingProxyType(
    {
        "silu": Activation.SILU,
        "swish": Activation.SILU,
        "relu": Activation.RELU,
        "gelu": Activation.GELU,
        "gelu_new": Activation.GELU_TANH,
        "gelu_pytorch_tanh": Activation.GELU_TANH,
    }
)


@dataclass(frozen=True)
class Recorded:
    """The places in a recorded pass that its runner needs."""

    logits: Value
    embedding: Matrix
    output_layer: Matrix
    layer_inputs: Sequence[Value] = ()  # for a head to read


class Architecture(ABC):
    """Creating one reads the config alone, so that a model is refused before it is downloaded."""

    vocab_size: int
    context_length: int
    layer_states: Sequence[LayerState]  # what each layer keeps between passes
    fixed_context = True  # whether positions past `context_length` cannot be computed
    has_encoder = False

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    @abstractmethod
    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Recorded:
        """Record a pass in `graph`, and the encoder's if there is one."""


@dataclass(frozen=True)
class Windows:
    """The layers that attend to the last `size` positions only."""

    size: int = 0
    slides: Callable[[int], bool] = lambda layer: False

    @classmethod
    def read(cls, config: Config, layers: int, slides: Callable[[int], bool]) -> Self:
        """`slides` is the architecture's own pattern, for a config without layer_types."""
        if config.get("sliding_window") is None:
            return cls()
        size, kinds = config.size("sliding_window"), config.get("layer_types")
        if kinds is None:
            return cls(size, slides)
        if not isinstance(kinds, list) or len(kinds) != layers:
            config.invalid("layer_types", "a list with an entry for each layer")
        if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            config.unsupported("layer_types", "it takes full_attention, sliding_attention")
        return cls(size, lambda layer: bool(kinds[layer] == "sliding_attention"))

    def of(self, layer: int) -> int:
        """Zero for a layer that sees everything."""
        return self.size if self.slides(layer) else 0


def project(graph: Graph, x: Value, layer: Linear) -> Value:
    return graph.multiply(x, layer)[0]


def self_attention(
    graph: Graph,
    x: Value,
    projections: Sequence[Linear],
    layer: int,
    scale: float,
    *,
    head_norms: Sequence[Norm] = (),
    frequencies: Sequence[float] = (),
    bias: Sequence[float] = (),
) -> Value:
    """`projections` are of the queries, keys, values and output; `head_norms`, of the first two."""
    queries, keys, values = graph.multiply(x, *projections[:3])
    if head_norms:
        queries, keys = map(graph.normalize_heads, (queries, keys), head_norms)
    if frequencies:
        size = graph.head_size(layer)
        queries, keys = (graph.rotate(heads, size, frequencies) for heads in (queries, keys))
    graph.store(keys, values, layer)
    attended = graph.attend(queries, layer, scale, bias=bias)
    return project(graph, attended, projections[3])


def feed_forward(graph: Graph, x: Value, kind: Activation, layers: Sequence[Linear]) -> Value:
    """`layers` are (up, down), or (gate, up, down)."""
    inner, *gated = graph.multiply(x, *layers[:-1])
    return project(graph, graph.activate(inner, kind, *gated), layers[-1])
