"""Acceptance rules. Each takes a step's drafts and returns those it accepts, then one more token.

With γ drafts, `draft_probs` (q) has γ rows and `target_probs` (p) has γ + 1. Row i is the
distribution of the token that follows the first i drafts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from leadout.errors import LeadoutError
from leadout.kernels import Floats, total
from leadout.noise import Noise

__all__ = ["Noise", "Rule", "block", "coupled", "rejection"]

SUM_TOLERANCE = 1e-3  # far above float32's rounding, far below a missing softmax

Rows = Sequence[Floats] | Floats


class Rule(Protocol):
    def __call__(
        self, drafts: Sequence[int], draft_probs: Rows, target_probs: Rows, noise: Noise, /
    ) -> Iterable[int]: ...


def coupled(
    drafts: Sequence[int], draft_probs: Rows, target_probs: Rows, noise: Noise
) -> list[int]:
    """Daliri et al. 2024: accept a draft if the target picks it. Drafts cannot change the text."""
    drafts, _, target_rows = _checked(drafts, draft_probs, target_probs)
    tokens = [noise.choose(target_rows[0])]
    while len(tokens) <= len(drafts) and tokens[-1] == drafts[len(tokens) - 1]:
        tokens.append(noise.choose(target_rows[len(tokens)], len(tokens)))
    return tokens


def rejection(
    drafts: Sequence[int],
    draft_probs: Rows,
    target_probs: Rows,
    noise: Noise,
    lenience: float = 1.0,
) -> list[int]:
    """Algorithm 1 of Leviathan et al. 2022, and Algorithm 2 of Chen et al. 2023.

    A `lenience` (l) below 1 is lossy: a token may be drawn with probability up to p / l.
    """
    drafts, draft_probs, target_probs = _checked(drafts, draft_probs, target_probs)
    if not (isinstance(lenience, float | Real) and 0 < lenience <= 1):
        raise LeadoutError(f"lenience must be above 0 and at most 1, not {repr(lenience)[:40]}")
    for index, token in enumerate(drafts):
        p, q = target_probs[index], draft_probs[index]
        if noise.uniform() * lenience * float(q[token]) >= float(p[token]):
            residual = np.maximum(p - lenience * q, 0)
            return [*drafts[:index], noise.draw(_unless_empty(residual, p))]
    return [*drafts, noise.draw(target_probs[len(drafts)])]


def block(drafts: Sequence[int], draft_probs: Rows, target_probs: Rows, noise: Noise) -> list[int]:
    """Block verification (Sun et al. 2024): the drafts are judged together, so that a likely token
    can make up for an unlikely one before. On average it accepts no fewer than `rejection`."""
    drafts, draft_probs, target_probs = _checked(drafts, draft_probs, target_probs)
    accepted, following = 0, None
    weight = 1.0  # the paper's p_i: the probability that the drafts so far are kept
    for index in range(len(drafts) + 1):
        p = target_probs[index]
        if index < len(drafts):
            q = draft_probs[index]
            residual = np.maximum(weight * p - q, 0, dtype=np.float32)
            mass = total(residual)
            end_here = noise.uniform() * (mass + (1 - weight)) < mass
            weight = min(1.0, weight * float(p[drafts[index]]) / float(q[drafts[index]]))
        else:
            residual, end_here = p, noise.uniform() < weight
        if end_here:
            accepted, following = index, residual
    return [*drafts[:accepted], noise.draw(target_probs[0] if following is None else following)]


@dataclass(frozen=True)
class AcceptanceRule:
    """A rule, and what it needs of the engine. The defaults are those of a user's function."""

    name: str | None  # None for a user's function
    function: Rule
    # True if the target samples each token as in plain decoding. Then drafts cannot change the
    # text, and the rule can verify a tree. The others verify a chain, and keep the distribution.
    keeps_text: bool = False
    takes_lenience: bool = False
    judges_blocks: bool = False  # whether a draft's fate may depend on the drafts after it

    @cached_property
    def needs_draft_probs(self) -> bool:
        """Whether drafts must be drawn with fresh noise, and come with their distribution q."""
        return not self.keeps_text


RULES = (
    AcceptanceRule("coupled", coupled, keeps_text=True),
    AcceptanceRule("rejection", rejection, takes_lenience=True),
    AcceptanceRule("block", block, judges_blocks=True),
)


def resolve(rule: str | Rule, lenience: float = 1.0) -> AcceptanceRule:
    """The rule with this name or this function."""
    for known in RULES:
        if rule is known.function or (isinstance(rule, str) and rule == known.name):
            lenient = partial(rejection, lenience=lenience)
            return replace(known, function=lenient) if known.takes_lenience else known
    assert callable(rule)
    return AcceptanceRule(None, rule, judges_blocks=True)


def _checked(
    drafts: Sequence[int], draft_probs: Rows, target_probs: Rows
) -> tuple[list[int], list[Floats], list[Floats]]:
    """The arguments as ints and rows of float32, from lists or arrays of any precision."""
    try:
        tokens, q, p = list(drafts), _rows(draft_probs), _rows(target_probs)
    except (TypeError, ValueError):
        raise LeadoutError(
            "a rule takes a list of token ids, then two lists of rows of probabilities"
        ) from None
    if (len(q), len(p)) != (len(tokens), len(tokens) + 1):
        raise LeadoutError(
            f"{len(tokens)} drafts need {len(tokens)} rows of draft_probs and {len(tokens) + 1} "
            f"of target_probs, not {len(q)} and {len(p)}"
        )
    for name, rows in ("target_probs", p), ("draft_probs", q):
        for index, row in enumerate(rows):
            if row.ndim != 1 or row.shape != p[0].shape:
                raise LeadoutError(
                    f"row {index} of {name} has shape {row.shape}; "
                    "every row needs one probability for each token of the vocabulary"
                )
            if not (abs(total(row) - 1) <= SUM_TOLERANCE and row.min() >= 0):
                raise LeadoutError(
                    f"row {index} of {name} must be probabilities that sum to 1; normalize it"
                )
    for token, row in zip(tokens, q, strict=True):
        if not (isinstance(token, int | Integral) and 0 <= token < len(row) and row[token] > 0):
            raise LeadoutError(
                f"the draft {repr(token)[:40]} has no chance in its row of draft_probs; "
                "pass the distribution that it was drawn from"
            )
    return [int(token) for token in tokens], q, p


def _rows(rows: Iterable[ArrayLike]) -> list[Floats]:
    return [np.asarray(row, np.float32, order="C") for row in rows]


def _unless_empty(residual: Floats, fallback: Floats) -> Floats:
    """Where p equals q, only rounding can reject a draft, and it leaves no residual."""
    return residual if residual.any() else fallback
