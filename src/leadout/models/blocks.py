"""The pieces that architectures share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from types import MappingProxyType

import numpy as np

from leadout.kernels import Activation, Graph, Linear, Value
from leadout.models.config import Config
from leadout.models.weights import Weights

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


class Architecture(ABC):
    """Creating one reads the config alone, so that a model is refused before it is downloaded."""

    vocab_size: int
    context_length: int
    cache_layers: int
    cache_heads: int
    head_size: int
    fixed_context = True  # whether positions past `context_length` are out of its reach
    has_encoder = False

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    @abstractmethod
    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Value:
        """Record a pass in `graph`, and the encoder's if there is one. Returns the logits."""


def project(graph: Graph, x: Value, layer: Linear) -> Value:
    return graph.multiply(x, layer)[0]


def self_attention(
    graph: Graph,
    x: Value,
    projections: Sequence[Linear],
    layer: int,
    scale: float,
    rotary: bool = False,
    bias: Sequence[float] = (),
) -> Value:
    """`projections` are those of the queries, keys, values and output."""
    queries, keys, values = graph.multiply(x, *projections[:3])
    if rotary:
        queries, keys = graph.rotate(queries), graph.rotate(keys)
    graph.store(keys, values, layer)
    return project(graph, graph.attend(queries, layer, scale, bias=bias), projections[3])


def feed_forward(graph: Graph, x: Value, kind: Activation, layers: Sequence[Linear]) -> Value:
    """`layers` are (up, down), or (gate, up, down)."""
    inner, *gated = graph.multiply(x, *layers[:-1])
    return project(graph, graph.activate(inner, kind, *gated), layers[-1])


def rotary_frequencies(config: Config, head_size: int) -> list[float]:
    """Radians per position for each pair of dimensions, with linear or llama3 scaling."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for part in (config, rope):
        part.only(partial_rotary_factor=1)
    theta = rope.number("rope_theta", config.get("rope_theta", 10000))
    if theta < 1:
        (rope if rope.get("rope_theta") else config).invalid("rope_theta", "at least 1")
    if rope.number("factor", 1) < 1:
        rope.invalid("factor", "at least 1")
    key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.choice(key, "default", {name: name for name in ("default", "linear", "llama3")})
    # Decimal's powers are the same on every platform, and libm's are not.
    powers = [float(Decimal(theta) ** (Decimal(i) / head_size)) for i in range(0, head_size, 2)]
    frequencies = 1 / np.array(powers, np.float32)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / rope.number("factor")
    return [float(frequency) for frequency in frequencies]
