"""Rotary position embeddings (RoPE): the frequency of each pair of a head's dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from leadout.backends.native.config import MAX_SIZE, Config
from leadout.kernels import Floats

SCALINGS = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class Rotary:
    frequencies: Sequence[float]  # radians per position
    sharpness: float = 1  # multiplies the attention scores
    context: int = 0  # the context length that the scaling extends to, if it names one


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rotary(config: Config, head_size: int, partial: bool = False) -> Rotary:
    """`partial` is for architectures that may rotate only the first dimensions of a head."""
    return scaled_rotary(config, rope_section(config), head_size, "rope_theta", partial)


def scaled_rotary(
    config: Config, rope: Config, head_size: int, theta_key: str, partial: bool = False
) -> Rotary:
    """`rope` is the config's section on scaling. Older configs keep theta outside it."""
    key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.choice(key, "default", {name: name for name in SCALINGS})
    holder = config if rope.get("partial_rotary_factor") is None else rope
    if not (partial or kind == "proportional"):
        holder.only(partial_rotary_factor=1)
    turned = int(head_size * holder.number("partial_rotary_factor", 1))
    if not 2 <= turned <= head_size or head_size % 2 or (partial and turned % 2):
        holder.invalid("partial_rotary_factor", "a share of a head that is a whole number of pairs")
    head_size = turned if partial else head_size
    holder, theta_key = (
        (config, theta_key) if rope.get("rope_theta") is None else (rope, "rope_theta")
    )
    if (theta := holder.number(theta_key, 10000)) <= 1:
        holder.invalid(theta_key, "above 1")
    if rope.number("factor", 1) < 1:
        rope.invalid("factor", "at least 1")
    # Decimal's powers and logarithms are the same on every platform, and libm's are not.
    powers = [float(Decimal(theta) ** (Decimal(i) / head_size)) for i in range(0, head_size, 2)]
    frequencies: Floats = np.reciprocal(np.array(powers, np.float32))
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "proportional":  # the low frequencies become 0
        frequencies[turned // 2 :] = 0
        frequencies /= rope.number("factor", 1)
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        return Rotary(
            (kept * frequencies + (1 - kept) * frequencies / rope.number("factor")).tolist()
        )
    elif kind == "yarn":
        return _yarn(config, rope, theta, frequencies)
    return Rotary(frequencies.tolist())


def _yarn(config: Config, rope: Config, theta: float, frequencies: Floats) -> Rotary:
    """YaRN (Peng et al. 2023): high frequencies are kept, and low ones are interpolated."""
    factor, pairs = rope.number("factor"), len(frequencies)
    trained = rope.size("original_max_position_embeddings", config.get("max_position_embeddings"))

    def pair_that_turns(times: float) -> float:
        return pairs * _log(trained / (2 * math.pi * times)) / _log(theta)

    first = pair_that_turns(max(rope.number("beta_fast", 32), 1e-9))
    last = pair_that_turns(max(rope.number("beta_slow", 1), 1e-9))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    scaled = slowed * frequencies / factor + (1 - slowed) * frequencies
    gain = 1 + (growth := 0.1 * _log(factor))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    gain = rope.number("attention_factor", gain)  # multiplies both queries and keys
    return Rotary(scaled.tolist(), gain * gain, min(int(factor * trained), MAX_SIZE))


def _log(value: float) -> float:
    return float(Decimal(value).ln())
