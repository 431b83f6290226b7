"""A step on a GPU, where reading any result means waiting for it.

The host orders a whole step in advance, and reads all that came of it at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from leadout.kernels import Floats
from leadout.model import Span


@dataclass(frozen=True)
class Choice:
    """How to choose a token from a row of logits: argmax(log p + g), as the coupled rule does."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int  # of the Gumbel noise g


@dataclass(frozen=True)
class Chosen:
    token: int
    scores: Sequence[float]  # the best of log p + g, falling; NaN if nothing could be chosen


@dataclass(frozen=True)
class Chain:
    """Drafts to draw, one for each choice. The draft's cache gains all but the last."""

    span: Span  # the draft's, which scores the text's last token
    choices: Sequence[Choice]


@dataclass(frozen=True)
class Order:
    """The target's span, and a chain that is added after its last token and scored too."""

    span: Span
    chain: Chain | None = None
    choices: Sequence[Choice] | None = None  # one for each scored row; None asks for the logits


@dataclass(frozen=True)
class Outcome:
    drafts: Sequence[Chosen]
    rows: Sequence[Chosen] | Floats


@dataclass(frozen=True)
class Step:
    outcomes: Sequence[Outcome]
    draft_seconds: float  # by the device's clock
    typical: bool  # False if some of its time went on setting up, which will not recur
