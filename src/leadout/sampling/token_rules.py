"""What a checkpoint's generation config says about particular tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from leadout.errors import LeadoutError


@dataclass(frozen=True)
class TokenRules:
    end: frozenset[int] = frozenset()
    start: int | None = None  # stands in for an empty prompt
    decoder_start: int | None = None  # set for an encoder-decoder, whose prompt is its source
    forced: Mapping[int, int] = field(default_factory=dict)  # by position in the decoder
    forced_last: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens that may not be completed
    stop: tuple[str, ...] = ()  # texts that end an answer

    @classmethod
    def from_config(
        cls, values: Mapping[str, Any], vocab_size: int, has_encoder: bool, model: str
    ) -> Self:
        def invalid(key: str, wanted: str = "token ids") -> LeadoutError:
            return LeadoutError(
                f"{model}: {key} in the generation config must hold {wanted}, "
                f"not {repr(values.get(key))[:80]}; restore the model's own config"
            )

        def listed(value: Any) -> Sequence[Any]:
            return value if isinstance(value, list | tuple) else () if value is None else [value]

        def ids(key: str, value: Any = None) -> tuple[int, ...]:
            tokens = listed(values.get(key) if value is None else value)
            if not all(type(token) is int for token in tokens):
                raise invalid(key)
            return tuple(token for token in tokens if 0 <= token < vocab_size)

        forced = dict(enumerate(ids("forced_bos_token_id")[:1], start=1))
        for pair in listed(values.get("forced_decoder_ids")):
            if not isinstance(pair, list | tuple) or len(pair) != 2 or type(pair[0]) is not int:
                raise invalid("forced_decoder_ids")
            for token in ids("forced_decoder_ids", listed(pair[1])):
                forced[pair[0]] = token
        end = frozenset(ids("eos_token_id"))
        words = [ids("bad_words_ids", word) for word in listed(values.get("bad_words_ids")) if word]
        starts = ids("decoder_start_token_id") + ids("bos_token_id") + ids("pad_token_id")
        if has_encoder and not starts:
            raise invalid("decoder_start_token_id")
        stop = listed(values.get("stop_strings"))
        if not all(isinstance(text, str) for text in stop):
            raise invalid("stop_strings", "texts")
        return cls(
            end=end,
            start=next(iter(ids("bos_token_id")), None),
            decoder_start=starts[0] if has_encoder else None,
            forced=forced,
            forced_last=ids("forced_eos_token_id"),
            suppressed_first=ids("begin_suppress_tokens"),
            banned=(
                *((token,) for token in ids("suppress_tokens")),
                *(word for word in words if word and not (len(word) == 1 and word[0] in end)),
            ),
            stop=tuple(filter(None, stop)),
        )
