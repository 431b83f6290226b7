"""The settings that a chat starts with, shows, changes and saves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from cyclopts import Parameter

from leadout.checkpoints import Checkpoint
from leadout.cli.flags.options import ANSWER_GROUP, FlagSettings
from leadout.errors import LeadoutError
from leadout.sampling.recommended import RECOMMENDABLE, recommended_sampling
from leadout.settings import Settings

SETTABLE = (*RECOMMENDABLE, "frequency_penalty", "max_tokens", "seed")
# For a thinking model whose files recommend nothing. The model cards of DeepSeek-R1, Qwen3 and
# SmolLM3 all give these.
FOR_THINKING = {"temperature": 0.6, "top_p": 0.95}
_DEFAULTS = Settings()


@dataclass(frozen=True, kw_only=True)
class ChatSettings(FlagSettings):
    """Knows which flags were given, since `--temperature 0` must outrank a recommendation."""

    def __new__(cls, **given: Any) -> Self:
        settings = super().__new__(cls)
        object.__setattr__(settings, "_given", frozenset(given))
        return settings

    @property
    def given(self) -> frozenset[str]:
        names: frozenset[str] = vars(self)["_given"]
        return names


ChatFlags = Annotated[ChatSettings, Parameter(name="*", group=ANSWER_GROUP)]
DEFAULT_CHAT_SETTINGS = ChatSettings()


def recommended(flags: ChatSettings, checkpoint: Checkpoint, thinks: bool) -> tuple[Settings, str]:
    """The model's recommended sampling, overridden by the flags, and a note on its source."""
    values, source = recommended_sampling(checkpoint.sampling_config), "as the model recommends"
    if thinks and "temperature" not in values:
        values, source = FOR_THINKING | values, "as is usual for a thinking model"
    usable = [name for name in values if name not in flags.given and flags.num_beams == 1]
    settings = replace(flags, **{name: values[name] for name in usable})
    if not usable:
        return settings, ""
    return settings, source + ", but for your flags" * (len(usable) < len(values))


def changed_values(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in SETTABLE}
    return {name: value for name, value in values.items() if value != getattr(_DEFAULTS, name)}


def describe(settings: Settings) -> str:
    values = changed_values(settings)
    if settings.temperature == 0:
        for name in ("top_k", "top_p", "min_p", "seed"):  # they act only on sampling
            values.pop(name, None)
    parts = [
        f"{name} {v:g}" if isinstance(v, float) else f"{name} {v}" for name, v in values.items()
    ]
    return ", ".join(["greedy"] * (settings.temperature == 0) + parts)


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """None restores a setting's default."""
    for name in values:
        if name not in SETTABLE:
            raise LeadoutError(f"{name[:40]!r} is no setting of a chat; use {', '.join(SETTABLE)}")
    changes = {name: getattr(_DEFAULTS, name) if v is None else v for name, v in values.items()}
    return replace(settings, **changes)
