"""The reply of /v1/completions."""

import codecs
from collections import defaultdict

from leadout.logits import TokenLogprob
from leadout.server.events import Delta
from leadout.server.protocols.completions.bodies import CompletionBody
from leadout.server.protocols.completions.choices import ChoicesReply
from leadout.server.protocols.fields import Json
from leadout.server.protocols.reply import LEAST_LOGPROB, Served


class TextReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    prompt_in_choice = True

    def __init__(self, body: CompletionBody, served: Served) -> None:
        super().__init__(body, served)
        self.request, self._prompts, self._echoes = body.request(), body.prompts, body.echo
        self._offsets = defaultdict[int, int](int)  # by answer: where its next token starts
        decoder = codecs.getincrementaldecoder("utf-8")
        self._utf8 = defaultdict[int, codecs.IncrementalDecoder](lambda: decoder("replace"))

    def _content(self, delta: Delta) -> Json:
        index, text = delta.index, delta.text()
        tokens, entries, offsets = list[int](), list[TokenLogprob | None](), list[int]()
        if delta.echo:
            given = self._prompts[index // self.request.n]
            prompt = given if isinstance(given, str) else self._tokenizer.decode(given)
            text = prompt + text if self._echoes else text
            if self._echoes and self.request.settings.logprobs is not None:
                # Nothing precedes the first token, so it has no probability.
                tokens, entries = [*delta.echo.token_ids], [None, *delta.echo.logprobs]
                offsets = self._prompt_offsets(tokens, prompt)
            self._offsets[index] = len(prompt)
        if self.request.settings.logprobs is None:
            return {"text": text}
        for entry in delta.logprobs:
            offsets.append(self._offsets[index])
            piece = self._tokenizer.vocabulary.output(entry.token_id)
            self._offsets[index] += len(self._utf8[index].decode(piece))
        tokens += (entry.token_id for entry in delta.logprobs)
        entries += delta.logprobs
        logprobs = {
            "tokens": [*map(self._name, tokens)],
            "token_logprobs": [entry and max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_offsets(self, tokens: list[int], prompt: str) -> list[int]:
        """Where each token starts in the prompt, skipping any start token or space added to it."""
        data, at, offsets = prompt.encode(), 0, []
        utf8, characters = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for piece in map(self._tokenizer.vocabulary.spelling, tokens):
            offsets.append(characters)
            for form in piece, piece.removeprefix(b" "):
                if data.startswith(form, at):
                    at, characters = at + len(form), characters + len(utf8.decode(form))
                    break
        return offsets

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        pairs = (*entry.top[: self.request.settings.logprobs], (entry.token_id, entry.logprob))
        return {self._name(token): max(logprob, LEAST_LOGPROB) for token, logprob in pairs}

    def _name(self, token: int) -> str:
        """A token as a key of top_logprobs. Partial characters are spelled as bytes, to stay
        distinct."""
        spelling = self._tokenizer.vocabulary.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
