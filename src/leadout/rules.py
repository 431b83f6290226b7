"""The acceptance rules, as functions on plain arrays."""

from leadout.sampling.noise import Noise
from leadout.sampling.rules import Rule, block, coupled, rejection

__all__ = ["Noise", "Rule", "block", "coupled", "rejection"]
