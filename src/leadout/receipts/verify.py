"""`leadout.verify`: whether results are what a model writes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from leadout.checkpoints import open_checkpoint
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.receipt import RECORDED_SETTINGS, Formats
from leadout.engine.results import Completion
from leadout.errors import LeadoutError
from leadout.llm import LLM, engine_of
from leadout.loading.load import load_target
from leadout.receipts.claims import Claim, claims_of, read_results, require_true
from leadout.receipts.receipt import Receipt, read_receipt
from leadout.receipts.replay import replay
from leadout.settings import LoadSettings, Settings, from_keywords
from leadout.text.infill import InfillPrompt

Result = Completion | Mapping[str, Any]


@dataclass(frozen=True)
class Verification:
    """The outcome for one answer. It is true only if the answer passed."""

    name: str  # its place among the results
    problem: str | None = None
    # Set if the answer passed. A prompt, a bias or a constraint can force any text, so check these.
    prompt: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that shaped the text
    tokens: int = 0

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        """Untrusted text is quoted and escaped, so that it cannot pose as a line of the report."""
        if self.problem is not None:
            problem = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in self.problem)
            return f"{self.name}: FAILED: {problem}"
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return (
            f"{self.name}: verified, {self.tokens} token{'s' * (self.tokens != 1)}\n"
            f"  prompt: {self.prompt!r}\n  settings: {settings or 'the defaults'}"
        )


@dataclass(frozen=True)
class VerifyReport:
    """True only if every answer passed."""

    answers: list[Verification]

    def __bool__(self) -> bool:
        return all(self.answers)

    def __str__(self) -> str:
        return "\n".join(map(str, self.answers))


def verify(
    results: str | os.PathLike[str] | Result | Iterable[Result],
    model: str | os.PathLike[str] | LLM,
    **options: Any,
) -> VerifyReport:
    """Check that `model` writes these answers, as their receipts say.

    `results` is a file's path, a `Completion`, a JSON result, a reply of the server, a receipt, or
    a list of those. A model that is named is loaded in the receipts' formats, and `options` such
    as device, threads and context are those of `load`.
    """
    if isinstance(model, LLM) and options:
        raise LeadoutError(f"the model is loaded already; leave out {', '.join(options)}")
    return VerifyReport([*verify_each(results, model, from_keywords(LoadSettings, options))])


def verify_each(
    results: object, model: str | os.PathLike[str] | LLM, loading: LoadSettings
) -> Iterator[Verification]:
    verifier, count = _Verifier(model, loading), 0
    for name, result in _named(results):
        for claim in claims_of(name, result):
            count += 1
            yield verifier.verify(claim)
    if not count:
        raise LeadoutError("there is no result to verify; give one that was made with --receipt")


def _named(results: object) -> Iterable[tuple[str, object]]:
    if isinstance(results, str | os.PathLike):
        return read_results(Path(results))
    if isinstance(results, Completion | Mapping) or not isinstance(results, Iterable):
        return [("the result", results)]
    return ((f"item {number}", result) for number, result in enumerate(results, 1))


class _Verifier:
    """Hashes the model once, and loads it only for a receipt that names that digest."""

    def __init__(self, model: str | os.PathLike[str] | LLM, loading: LoadSettings) -> None:
        if not isinstance(model, str | os.PathLike | LLM):
            raise LeadoutError("model must be a model's id or path, or what leadout.load returns")
        self._model, self._loading = model, loading
        self._engine = engine_of(model) if isinstance(model, LLM) else None
        if loading.backend == "torch" or (self._engine and not self._engine.target.formats):
            raise LeadoutError("only the native backend repeats a text exactly; verify with that")
        if loading.draft_weights:
            raise LeadoutError("the answer is its own draft; leave out draft_weights")

    def verify(self, claim: Claim) -> Verification:
        """A bad claim gives a failed `Verification`. An error in loading or running the model
        raises."""
        if claim.problem:
            return Verification(claim.name, claim.problem)
        try:
            receipt = read_receipt(claim.receipt)
        except LeadoutError as error:
            return Verification(claim.name, str(error))
        if problem := self._mismatch(receipt):
            return Verification(claim.name, problem)
        engine = self._engine_for(receipt.formats)
        try:
            answer = replay(engine, receipt, _with_logprobs(receipt, claim))
            require_true(claim, receipt, answer, engine.target.tokenizer)
        except LeadoutError as error:
            return Verification(claim.name, str(error))
        spelled = b"".join(map(engine.target.tokenizer.vocabulary.spelling, receipt.prompt_ids))
        prompt = spelled.decode(errors="replace")
        return Verification(claim.name, None, prompt, _shaping(receipt), len(answer.token_ids))

    @cached_property
    def _digest(self) -> str | None:
        if isinstance(self._model, LLM):
            return engine_of(self._model).target.fresh_digest()
        return open_checkpoint(self._model).compute_digest(afresh=True)

    def _mismatch(self, receipt: Receipt) -> str | None:
        if receipt.model_digest != self._digest:
            return (
                f"the model is another one: the receipt names {receipt.model_digest[:64]}, "
                f"and this one is {self._digest}"
            )
        wanted, asked = receipt.formats, self._loading
        if isinstance(self._model, LLM):
            fits = engine_of(self._model).target.formats == wanted
        else:  # a format that is left at its default is taken from the receipt
            fits = asked.weights in (None, wanted.weights) and asked.cache in ("f16", wanted.cache)
        if fits:
            return None
        return f"it was written with weights={wanted.weights} and cache={wanted.cache}; use those"

    def _engine_for(self, formats: Formats) -> LLMEngine:
        if self._engine is None or self._engine.target.formats != formats:
            self._engine = None  # so that only one copy of the weights is in memory
            loading = replace(
                self._loading, backend="native", weights=formats.weights, cache=formats.cache
            )
            target, loader = load_target(self._model, loading, draft=None)
            if target.digest != self._digest:
                raise LeadoutError(f"{target.name} changed while it was loading; try again")
            self._engine = engine_of(LLM(target, loader.load(None)))
        return self._engine


def _with_logprobs(receipt: Receipt, claim: Claim) -> Settings:
    """The receipt's settings, asking for the log-probabilities that the result gives."""
    asked: dict[str, Any] = {}
    places = {"logprobs": len(receipt.token_ids), "prompt_logprobs": len(receipt.prompt_ids) - 1}
    for name, count in places.items():
        if claim.fields and (alternatives := claim.alternatives(name)) is not None:
            # A claim with the wrong number of entries fails anyway, so skip the costly
            # alternatives.
            asked[name] = alternatives if len(claim.fields[name]) == count else 0
    return replace(receipt.settings, **asked)


def _shaping(receipt: Receipt) -> dict[str, Any]:
    settings, defaults = receipt.settings, Settings()
    shown = {name: getattr(settings, name) for name in RECORDED_SETTINGS}
    shown = {name: value for name, value in shown.items() if value != getattr(defaults, name)}
    if receipt.finish_reason != "length":  # the limit cut nothing
        del shown["max_tokens"]
    if settings.temperature > 0:
        shown |= {"seed": settings.seed} | ({"choice": settings.choice} if settings.choice else {})
    if isinstance(receipt.prompt, InfillPrompt):
        shown["end_ids"] = sorted(receipt.prompt.end)
    if receipt.formats.weights:
        shown["weights"] = receipt.formats.weights
    if receipt.formats.cache != "f16":
        shown["cache"] = receipt.formats.cache
    return shown
