"""What a caller can set, declared and checked once for the library and the command."""

import difflib
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar, cast

from leadout import rules
from leadout.errors import LeadoutError

RULES = tuple(rule.name for rule in rules.RULES)
WEIGHTS = ("int8", "int4")
MAX_DRAFT_LENGTH = 64
MAX_BATCH = 1024
MAX_BEAMS = 32
MAX_THREADS = 1024
MEGABYTE = 10**6

T = TypeVar("T", "Settings", "LoadSettings")


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """How a model is held and run.

    Parameters
    ----------
    weights
        Quantize to int8 or int4. By default the weights stay as stored.
    draft_weights
        The same for a draft model, or stored. By default int8, or int4 beside a 4-bit model.
    cache
        The format of keys and values: f16, q8 for half the memory and more speed in a long context,
        or f32 to compare with another implementation.
    backend
        What runs the model: native, torch, or auto for torch only where native cannot.
    device
        cpu, cuda or cuda:1, or another of torch's, such as mps. By default, an NVIDIA GPU takes as
        much of the model as fits, if that is faster.
    gpu_memory
        The most megabytes to allocate on an NVIDIA GPU. By default, all that are free.
    threads
        By default, the least of the CPU affinity, the cgroup quota and the performance cores.
    context
        The most tokens in a prompt and its answer. By default, the model's own limit.
    """

    weights: str | None = None
    draft_weights: str | None = None
    cache: str = "f16"
    backend: str = "auto"
    device: str | None = None
    gpu_memory: int | None = None
    threads: int | None = None
    context: int | None = None

    def __post_init__(self) -> None:
        _one_of(self, "weights", (None, *WEIGHTS))
        _one_of(self, "draft_weights", (None, *WEIGHTS, "stored"))
        _one_of(self, "cache", ("f16", "q8", "f32"))
        _one_of(self, "backend", ("auto", "native", "torch"))
        if not isinstance(self.device, str | None):
            _refuse(self, "device", "a name such as cuda, mps or cpu")
        _whole(self, "gpu_memory", 1, 1 << 30, optional=True)
        _whole(self, "threads", 1, MAX_THREADS, optional=True)
        _whole(self, "context", 2, 1 << 24, optional=True)

    @property
    def quantizes(self) -> bool:
        """Whether it asks for a format that only the native backend has."""
        return self.weights is not None or self.cache == "q8"


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    """How requests share a model. None of this changes a text.

    Parameters
    ----------
    max_batch
        The most requests in one pass. The rest wait.
    cache_memory
        Megabytes for the caches of running requests. By default, most of the free memory.
    prefix_memory
        Megabytes for the caches of finished requests, whose prefixes later ones reuse. 0 is off.
        By default, they use memory that is free.
    share_text
        Draft from other requests' answers too. A client could then learn of those from its speed.
    """

    max_batch: int = 16
    cache_memory: int | None = None
    prefix_memory: int | None = None
    share_text: bool = False

    def __post_init__(self) -> None:
        _whole(self, "max_batch", 1, MAX_BATCH)
        _whole(self, "cache_memory", 1, 1 << 30, optional=True)
        _whole(self, "prefix_memory", 0, 1 << 30, optional=True)
        _one_of(self, "share_text", (True, False))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one answer is generated.

    Parameters
    ----------
    max_tokens
        The most tokens to write. By default, what the context leaves.
    min_tokens
        No end token or stop string ends the answer before this many tokens.
    temperature
        0 is greedy.
    top_k
        Keep the k likeliest tokens. 0 keeps all.
    top_p
        Keep the fewest likeliest tokens that hold this share of the probability.
    min_p
        Drop tokens less likely than this share of the likeliest.
    seed
        Any 64-bit integer. By default a fresh one, which is reported.
    stop
        End before the first of these strings.
    repetition_penalty
        Above 1, discourages tokens that are in the prompt or the answer.
    presence_penalty
        Taken from the logit of each token that is in the answer.
    frequency_penalty
        The same, once for each time that it is there.
    logit_bias
        Added to the logits, by token id.
    logits_processors
        Pure functions of (tokens, logits) that return logits.
    json_schema
        Write JSON that fits this schema.
    regex
        Write text that matches this regular expression.
    grammar
        Write text in this grammar.
    logprobs
        Report each token's log-probability, and this many of the likeliest tokens'.
    num_beams
        Above 1, search with this many beams.
    length_penalty
        A finished beam's score is divided by its length to this power.
    speculate
        Draft tokens ahead. The text is the same either way.
    draft_length
        Draft one chain of this many tokens a step. By default the planner decides.
    rule
        coupled keeps the text for a seed; rejection and block keep the distribution.
    lenience
        LOSSY below 1, with the rejection rule: accepts more drafts and changes the distribution.
    prediction
        Your guess at the answer, such as the file being edited. It changes only the speed.
    ignore_eos
        Write on past the model's end tokens, until max_tokens or a stop string.
    prompt_logprobs
        Report each prompt token's log-probability, and this many of the likeliest tokens'.
    choice
        Which of a seed's answers to write. A request for n answers gets 0 to n - 1.
    receipt
        Add a receipt, with which anyone can verify the answer. It holds the prompt.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logits_processors: Sequence[Callable[..., Any]] = ()
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    logprobs: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    speculate: bool = True
    draft_length: int | None = None
    rule: str | Callable[..., Iterable[int]] = "coupled"
    lenience: float = 1.0
    prediction: str | None = None
    ignore_eos: bool = False
    prompt_logprobs: int | None = None
    choice: int = 0
    receipt: bool = False

    def __post_init__(self) -> None:
        _whole(self, "prompt_logprobs", 0, 2**31 - 1, optional=True)
        # A prompt can be scored without an answer.
        _whole(self, "max_tokens", int(self.prompt_logprobs is None), 2**31 - 1, optional=True)
        _whole(self, "min_tokens", 0, 2**31 - 1 if self.max_tokens is None else self.max_tokens)
        _whole(self, "top_k", 0, 2**31 - 1)
        _whole(self, "seed", -(2**63), 2**64 - 1, optional=True)
        _whole(self, "choice", 0, 2**32 - 1)
        _whole(self, "logprobs", 0, 2**31 - 1, optional=True)
        _whole(self, "num_beams", 1, MAX_BEAMS)
        _whole(self, "draft_length", 0, MAX_DRAFT_LENGTH, optional=True)
        _number(self, "temperature", 0, 1e6)
        _number(self, "top_p", 0, 1, above=True)
        _number(self, "min_p", 0, 1)
        _number(self, "repetition_penalty", 1e-6, 1e6)
        _number(self, "presence_penalty", -1e6, 1e6)
        _number(self, "frequency_penalty", -1e6, 1e6)
        _number(self, "length_penalty", -10, 10)
        _number(self, "lenience", 0, 1, above=True)
        _one_of(self, "speculate", (True, False))
        _one_of(self, "ignore_eos", (True, False))
        _one_of(self, "receipt", (True, False))
        if not callable(self.rule):
            _one_of(self, "rule", RULES)
        for name in ("prediction", "regex", "grammar"):
            if not isinstance(getattr(self, name), str | None):
                _refuse(self, name, "text")
        if not isinstance(self.json_schema, Mapping | str | None):
            _refuse(self, "json_schema", "a mapping, or JSON text")
        self._check_collections()
        self._check_combinations()

    @property
    def lossy(self) -> bool:
        return self.lenience < 1

    @property
    def acceptance_rule(self) -> rules.AcceptanceRule:
        return rules.resolve(self.rule, self.lenience)

    @property
    def drafts_decide_text(self) -> bool:
        """Whether a seed gives one text, but another with other drafts. They must then be the same
        in every release."""
        return self.draft_length is not None and not self.acceptance_rule.keeps_text

    def _check_collections(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(s, str) and s for s in stop):
            _refuse(self, "stop", "a string or a list of strings, none of them empty")
        object.__setattr__(self, "stop", tuple(stop))

        processors = self.logits_processors
        if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
            _refuse(self, "logits_processors", "a list of functions of (tokens, logits)")
        object.__setattr__(self, "logits_processors", tuple(processors))

        bias: Any = self.logit_bias
        if not isinstance(bias, Mapping) or not all(
            isinstance(token, Integral)
            and isinstance(value, Real)
            and (-1e30 <= cast(float, value) <= 1e30 or value == -math.inf)
            for token, value in bias.items()
        ):
            _refuse(self, "logit_bias", "a mapping from token ids to numbers")
        object.__setattr__(self, "logit_bias", {int(k): float(v) for k, v in bias.items()})

    def _check_combinations(self) -> None:
        constraints = sum(item is not None for item in (self.json_schema, self.regex, self.grammar))
        if constraints > 1:
            raise LeadoutError("json_schema, regex and grammar exclude each other; set only one")
        if constraints and self.ignore_eos:
            raise LeadoutError("a constrained answer must end; leave out ignore_eos")
        if self.lossy and (not self.acceptance_rule.takes_lenience or self.temperature == 0):
            raise LeadoutError("lenience needs rule=rejection and a temperature above 0; set both")
        if self.lossy and not self.speculate:
            raise LeadoutError("lenience acts only on drafts; leave it out, or speculate")
        if self.num_beams == 1 and self.length_penalty != 1:
            raise LeadoutError("length_penalty acts only on beam search; set num_beams above 1")
        conflicts = {
            "temperature": self.temperature > 0,
            "top_k": self.top_k > 0,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "stop": bool(self.stop),
            "prediction": bool(self.prediction),
            "max_tokens=0": self.max_tokens == 0,
            "rule": not self.acceptance_rule.keeps_text,
        }
        for name, is_set in conflicts.items():
            if is_set and self.num_beams > 1:
                raise LeadoutError(f"beam search cannot take {name}; leave it out, or num_beams")


def from_keywords(kind: type[T], keywords: Mapping[str, Any]) -> T:
    """Settings from a call's keywords, in which None means the default."""
    names = [item.name for item in fields(kind)]
    for name in keywords:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(names)}"
            raise LeadoutError(f"there is no option {name!r}; {advice}")
    return kind(**{name: value for name, value in keywords.items() if value is not None})


def derived_seed(seed: int, index: int) -> int:
    """The seed for item `index` of a job, so that its items do not share their random draws.

    It is below 2⁵³, so any JSON reader keeps it exact. Users' texts depend on it: never change it.
    """
    digest = hashlib.sha256(f"{seed % 2**64} {index}".encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 11


def _refuse(settings: object, name: str, wanted: str) -> NoReturn:
    value = getattr(settings, name)
    try:
        shown = " ".join(repr(value)[:80].split())
    except ValueError:  # Python will not print an integer of thousands of digits
        shown = "so large a number"
    raise LeadoutError(f"{name} must be {wanted}, not {shown}")


def _one_of(settings: object, name: str, choices: Sequence[object]) -> None:
    value = getattr(settings, name)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        _refuse(settings, name, " or ".join(str(item) for item in choices if item is not None))


def _whole(settings: object, name: str, low: int, high: int, optional: bool = False) -> None:
    value = getattr(settings, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        _refuse(settings, name, f"a whole number from {low} to {high}")
    object.__setattr__(settings, name, int(value))


def _number(settings: object, name: str, low: float, high: float, above: bool = False) -> None:
    value: Any = getattr(settings, name)
    is_number = not isinstance(value, bool) and isinstance(value, Real)
    if not is_number or not low <= cast(float, value) <= high or (above and value == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        _refuse(settings, name, f"a number {bounds}")
    object.__setattr__(settings, name, float(value))
