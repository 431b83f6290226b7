"""The tokenizer, whichever format it came from."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from leadout.errors import LeadoutError, PromptTooLongError
from leadout.text.gguf_repairs import ModelfilePrompt, completed_metadata, with_ollamas_prompt
from leadout.text.messages import checked_messages
from leadout.text.segments import SegmentCache
from leadout.text.template_sandbox import Rendering, TemplateSandbox
from leadout.text.vocabulary import SPACE_MARK, TokenizerParts

# Tokenizing takes a hundred bytes or more per character, so length is capped first.
# Prose averages four characters a token.
MAX_CHARS_PER_TOKEN = 32
MIN_CHAR_LIMIT = 2**20
CHUNK_CHARS = 2**16
CHUNK_SLACK = 64  # far more tokens than cutting a text in one place adds
MAX_UNSHARED_TOKENS = 256
# Llama 3.1 gave names to some of Llama 3's spare tokens, and numbered the rest anew.
RESERVED_TOKEN = re.compile(r"<\|reserved_special_token_\d+\|>")


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, parts: TokenizerParts) -> None:
        self._parts = parts
        self._sandbox = TemplateSandbox()
        self.segments = SegmentCache(parts)
        self.vocabulary = parts.vocabulary
        self.size: int = max(parts.vocabulary.tokens, default=-1) + 1
        self.bos_id: int | None = parts.named_ids.get("bos_token")
        self.eos_id: int | None = parts.named_ids.get("eos_token")
        self.chat_template: str | None = parts.chat_templates.get("default")

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Read tokenizer.json, and the config and chat templates beside it."""
        from leadout.text.folder import read_folder

        return cls(read_folder(folder))

    @classmethod
    def from_gguf(
        cls, metadata: Mapping[str, Any], source: str, modelfile: ModelfilePrompt | None = None
    ) -> Self:
        """Build from GGUF keys as plain Python values. `source` names the file in errors."""
        from leadout.text.gguf_metadata import read_gguf

        parts = read_gguf(completed_metadata(metadata), source)
        return cls(with_ollamas_prompt(parts, metadata, modelfile or ModelfilePrompt()))

    def encode(
        self, text: str, *, special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of `text`, with start and end tokens where the tokenizer adds them.

        `limit` refuses a text far beyond that many tokens without tokenizing all of it.
        The result may still be longer: the caller checks the exact count.
        """
        if not isinstance(text, str):
            raise LeadoutError(f"the prompt must be a string, not {type(text).__name__}")
        if limit is not None and len(text) > max(MIN_CHAR_LIMIT, MAX_CHARS_PER_TOKEN * limit):
            raise _too_long(text, limit)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LeadoutError(
                f"the prompt holds a lone surrogate (U+{ord(text[error.start]):04X}) at character "
                f"{error.start}; pass valid Unicode text"
            ) from None

        def encode_part(part: str, tokens_before: int) -> list[int]:
            if limit is not None and self._is_far_over(part, limit - tokens_before):
                raise _too_long(text, limit)
            return self._parts.encode(part, special_tokens)

        ids = None if special_tokens else self.segments.encode(text, encode_part)
        ids = encode_part(text, 0) if ids is None else ids
        # No model was trained on two start tokens, so a text that has its own gets no second.
        is_doubled = special_tokens and ids[:2] == [self.bos_id] * 2 and self._adds_start_token
        return ids[1:] if is_doubled else ids

    def _is_far_over(self, text: str, room: int) -> bool:
        """Whether `text` surely has more than `room` tokens, judged a chunk at a time. A text that
        is only a little over passes, so that the caller's error can give the exact count."""
        if len(text) <= max(CHUNK_CHARS, room):
            return room < -CHUNK_CHARS
        for start in range(0, len(text), CHUNK_CHARS):
            room -= len(self._parts.encode(text[start : start + CHUNK_CHARS], False)) - CHUNK_SLACK
            if room < 0:
                return True
        return False

    @cached_property
    def _adds_start_token(self) -> bool:
        return self._parts.encode("", True)[:1] == [self.bos_id]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Special tokens and ids outside the tokenizer give nothing."""
        text = b"".join(map(self.vocabulary.output, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.space_prefix else text

    def token_text(self, token_id: int) -> str:
        """One token for display, with its leading space. Part of a character shows as U+FFFD."""
        return self.vocabulary.spelling(token_id).decode(errors="replace")

    def same_tokens(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both, but for a few added tokens that only one of them uses.

        Those follow the other's last id, or stand where the other has a reserved token.
        """
        shorter, longer = sorted((self, other), key=lambda tokenizer: tokenizer.size)
        unshared = {token_id for token_id in longer._table if token_id >= shorter.size}
        return (
            len(unshared) <= MAX_UNSHARED_TOKENS
            and unshared <= longer.vocabulary.added
            and len(longer._table) == len(shorter._table) + len(unshared)
            and all(
                token_id in self.vocabulary.added
                and token_id in other.vocabulary.added
                and any(RESERVED_TOKEN.fullmatch(t._table[token_id]) for t in (self, other))
                for token_id, _ in shorter._table.items() - longer._table.items()
            )
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the id-to-token table, the same on every machine and in every format."""
        return hashlib.sha256(json.dumps(sorted(self._table.items())).encode()).hexdigest()

    @cached_property
    def _table(self) -> dict[int, str]:
        # GGUF writes the spaces in added tokens as spaces, and tokenizer.json as marks.
        return {n: token.replace(SPACE_MARK, " ") for n, token in self.vocabulary.tokens.items()}

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn. Encode it with `special_tokens=False`.

        `chat_template` is a Jinja template, or the name of one that the checkpoint carries.
        """
        return self.trace_chat(messages, tools, chat_template, template_kwargs, {}).text

    def trace_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        chat_template: str | None,
        template_kwargs: Mapping[str, Any] | None,
        kept: Mapping[str, Sequence[str]],
    ) -> Rendering:
        """As `render_chat`, and also tells which characters the template itself wrote."""
        if tools is not None and not (
            isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
        ):
            raise LeadoutError("tools must be a list of objects, each a function's JSON schema")
        extra = {} if template_kwargs is None else template_kwargs
        if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
            raise LeadoutError("template_kwargs must map variable names to values")
        for name in ("messages", "tools"):
            if name in extra:
                raise LeadoutError(f"pass {name} as its own argument, not in template_kwargs")
        variables = {
            **{
                name: self.vocabulary.tokens.get(n, "") for name, n in self._parts.named_ids.items()
            },
            "messages": self._with_opening(checked_messages(messages)),
            "tools": tools,
            "documents": None,
            "add_generation_prompt": True,
            **extra,
        }
        must_read = [*extra, "tools"] if tools else [*extra]
        return self._sandbox.render(self.template(chat_template, tools), variables, must_read, kept)

    def _with_opening(self, messages: list[dict[str, Any]]) -> list[Mapping[str, Any]]:
        """A conversation's own system message replaces the model's."""
        system, opening = self._parts.system, self._parts.opening
        if messages[0]["role"] in ("system", "developer"):
            return [messages[0], *opening, *messages[1:]]
        return [*[{"role": "system", "content": system}] * bool(system), *opening, *messages]

    def template_variables(self, template: str) -> frozenset[str]:
        """The names that a template reads."""
        return self._sandbox.variables(template)

    def template(self, chosen: str | None, tools: object) -> str:
        """The source of the template that `render_chat` takes for these arguments."""
        stored = self._parts.chat_templates
        if chosen is not None:
            if not isinstance(chosen, str) or not (chosen in stored or "{" in chosen):
                raise LeadoutError(
                    "chat_template must be the text of a Jinja template"
                    + (f", or one of {sorted(stored)}" if stored else "")
                )
            return stored.get(chosen, chosen)
        if tools and "tool_use" in stored:
            return stored["tool_use"]
        if self.chat_template:
            return self.chat_template
        if stored:
            raise LeadoutError(
                f"this model has no default chat template; set chat_template to one of {[*stored]}"
            )
        raise LeadoutError(
            "this model has no chat template; continue raw text with --raw or generate(), "
            "or pass chat_template="
        )


def _too_long(text: str, limit: int) -> LeadoutError:
    return PromptTooLongError(
        f"the prompt has {len(text):,} characters, too many for the context of {limit} tokens; "
        "shorten it"
    )
