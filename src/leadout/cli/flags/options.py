"""Flags that several commands share. The settings themselves are declared in leadout.settings.

A command takes them as `loading: LoadFlags = DEFAULT_LOADING` and
`settings: AnswerFlags = DEFAULT_SETTINGS`. Both arrive checked, and `keywords` turns either into
the arguments of `load`, `generate` or `chat`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from leadout.cli.flags.constraints import file_or_text
from leadout.cli.flags.user_code import load_object, names_code, running
from leadout.cli.output.terminal import note, typed_text
from leadout.errors import LeadoutError
from leadout.files import read_text
from leadout.loading.drafts import DraftChoice
from leadout.model import Model
from leadout.settings import LoadSettings, Settings
from leadout.speculation.drafters.protocol import Drafter

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_TEXT_BYTES = 16 * 2**20

MODEL_GROUP = Group("Model", sort_key=2)
ANSWER_GROUP = Group("Answer", sort_key=3)

PathOrDash = Annotated[Path, Parameter(allow_leading_hyphen=True)]
ModelFlag = Annotated[
    str,
    Parameter(
        group=MODEL_GROUP, help="A hub id, a folder, a GGUF file, repo:Q4_K_M or ollama:name:tag."
    ),
]
DraftFlag = Annotated[
    str,
    Parameter(
        group=MODEL_GROUP,
        help="auto, lookup, none, a model, a head, an n-gram table, or your own as module:object.",
    ),
]


def _logit_bias(pairs: Sequence[str]) -> dict[int, float]:
    bias = {}
    for pair in pairs:
        token_id, _, value = pair.partition("=")
        try:
            bias[int(token_id)] = float(value)
        except ValueError:
            raise LeadoutError(
                f"--logit-bias takes ID=VALUE, such as 42=-5, not {pair[:80]!r}"
            ) from None
    return bias


@dataclass(frozen=True, kw_only=True)
class FlagSettings(Settings):
    """Settings, with the few that a command line spells differently."""

    stop: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, show_default=False)] = ()
    logit_bias: Annotated[tuple[str, ...], Parameter(metavar="ID=VALUE", show_default=False)] = ()  # type: ignore[assignment]
    logits_processors: Annotated[Sequence[Callable[..., Any]], Parameter(parse=False)] = ()
    json_schema: Annotated[str | None, file_or_text("json_schema", "JSON for this schema")] = None
    regex: Annotated[str | None, file_or_text("regex", "text that matches this regex")] = None
    grammar: Annotated[str | None, file_or_text("grammar", "text in this Lark or GBNF")] = None
    speculate: Annotated[bool, Parameter(negative="--no-speculate")] = True
    rule: Annotated[
        str,
        Parameter(
            help="coupled keeps the text for a seed; rejection and block keep the distribution. "
            "Or your own, as module:object."
        ),
    ] = "coupled"
    prediction_file: Annotated[Path | None, Parameter(help="Read the prediction from here.")] = None

    def __post_init__(self) -> None:
        if isinstance(self.logit_bias, tuple):
            object.__setattr__(self, "logit_bias", _logit_bias(self.logit_bias))
        if isinstance(self.rule, str) and ":" in self.rule:
            name, rule = self.rule, load_object(self.rule)
            if not callable(rule):
                raise LeadoutError(f"{name} is not a function; name a rule that is one")
            object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "stop", tuple(typed_text(stop, "--stop") for stop in self.stop))
        if self.prediction is not None:
            object.__setattr__(self, "prediction", typed_text(self.prediction, "--prediction"))
        if self.prediction_file is not None:
            if self.prediction is not None:
                raise LeadoutError("give --prediction or --prediction-file, not both")
            text = read_text(self.prediction_file, limit=MAX_TEXT_BYTES)
            object.__setattr__(self, "prediction", text)
            object.__setattr__(self, "prediction_file", None)
        super().__post_init__()


LoadFlags = Annotated[LoadSettings, Parameter(name="*", group=MODEL_GROUP)]
AnswerFlags = Annotated[FlagSettings, Parameter(name="*", group=ANSWER_GROUP)]
DEFAULT_LOADING = LoadSettings()
DEFAULT_SETTINGS = FlagSettings()


def keywords(flags: Settings | LoadSettings) -> dict[str, Any]:
    """A group of flags as the library's keyword arguments."""
    kind = Settings if isinstance(flags, Settings) else LoadSettings
    return {item.name: getattr(flags, item.name) for item in fields(kind)}


def note_unused_sampling(settings: Settings) -> None:
    """Warn of the sampling flags that were given without a temperature."""
    names = "top_k", "top_p", "min_p", "seed", "choice"
    given = [name for name in names if getattr(settings, name) != getattr(DEFAULT_SETTINGS, name)]
    if given and settings.temperature == 0:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        note(f"greedy decoding does not use {flags}; set --temperature to sample", "yellow")


def resolve_draft(text: str) -> DraftChoice:
    """What `--draft` names, as `load` takes it."""
    if text == "none":
        return None
    if not names_code(text):
        return text
    draft = load_object(text)
    if isinstance(draft, type) or (callable(draft) and not isinstance(draft, Drafter | Model)):
        with running(text):
            draft = draft()
    if not isinstance(draft, Drafter | Model):
        raise LeadoutError(
            f"{text} is not a drafter; name an object with a propose() method, its class, "
            "or a function that returns one"
        )
    return draft
