"""The pieces that architectures share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

from leadout.backends.native.config import Config
from leadout.backends.native.weights import Weights
from leadout.kernels import Activation, DeviceMatrix, Graph, LayerState, Linear, Value

MAX_LAYERS = MAX_EXPERTS = 4096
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
    """The values in a recorded graph that are read or written when it runs."""

    logits: Value
    embedding: DeviceMatrix
    output_layer: DeviceMatrix
    # For a head to read: the input of each layer, and then that of the output layer.
    hidden_states: Sequence[Value] = ()
    # Whether the logits are exactly the output layer times the last of those states.
    plain_logits: bool = False


class Architecture(ABC):
    """The constructor reads only the config, so an unsupported model is refused before its weights
    are downloaded."""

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
        """`slides(layer)` is the architecture's default, for a config without layer_types."""
        if config.get("sliding_window") is None:
            return cls()
        size = config.size("sliding_window")
        kinds = read_layer_types(config, layers, "full_attention", "sliding_attention")
        if kinds is None:
            return cls(size, slides)
        return cls(size, lambda layer: kinds[layer] == "sliding_attention")

    def of(self, layer: int) -> int:
        """The layer's window, or 0 for full attention."""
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
    frequencies: Sequence[float] = (),
    bias: Sequence[float] = (),
) -> Value:
    """`projections` are of the queries, keys, values and output."""
    queries, keys, values = graph.multiply(x, *projections[:3])
    graph.store(rotated(graph, keys, layer, frequencies), values, layer)
    attended = graph.attend(rotated(graph, queries, layer, frequencies), layer, scale, bias=bias)
    return project(graph, attended, projections[3])


def rotated(graph: Graph, heads: Value, layer: int, frequencies: Sequence[float]) -> Value:
    return graph.rotate(heads, graph.head_size(layer), frequencies) if frequencies else heads


def output_layer(
    weights: Weights, table: DeviceMatrix, table_name: str, tied: bool
) -> DeviceMatrix:
    """As in transformers, a stored output layer that differs from the embeddings overrides a config
    that ties the two."""
    if tied and not weights.checkpoint.has_own_head("lm_head.weight", f"{table_name}.weight"):
        return table
    return weights.table("lm_head", table.outputs, table.inputs)


def capped(graph: Graph, logits: Value, cap: float) -> Value:
    return graph.scale(graph.activate(graph.scale(logits, 1 / cap), Activation.TANH), cap)


def read_routing(config: Config, count_key: str, per_row_key: str) -> tuple[int, int]:
    """How many experts a layer has, and how many each token uses."""
    count = config.size(count_key, most=MAX_EXPERTS)
    return count, config.size(per_row_key, most=count)


def read_layer_types(config: Config, layers: int, *known: str) -> list[str] | None:
    if (kinds := config.get("layer_types")) is None:
        return None
    if not isinstance(kinds, list) or len(kinds) != layers:
        config.invalid("layer_types", "a list with an entry for each layer")
    if any(kind not in known for kind in kinds):
        config.unsupported("layer_types", f"it takes {', '.join(known)}")
    return kinds


def feed_forward(graph: Graph, x: Value, kind: Activation, layers: Sequence[Linear]) -> Value:
    """`layers` are (up, down), or (gate, up, down)."""
    inner, *gated = graph.multiply(x, *layers[:-1])
    return project(graph, graph.activate(inner, kind, *gated), layers[-1])
