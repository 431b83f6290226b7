"""/v1/completions."""

import codecs
from collections import abc

from leadout.engine.inputs import Target
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.results import Completion
from leadout.engine.sequence import Sequence
from leadout.sampling.logprobs import TokenLogprob
from leadout.server.refusals import Refusal
from leadout.server.replies import LEAST_LOGPROB, Choice, Identity, Json, Kind, Reply
from leadout.server.sampling import settings_for
from leadout.server.schema import CompletionBody

KIND = Kind("cmpl", whole="text_completion", chunk="text_completion")


class Completions:
    def __init__(self, engine: LLMEngine, identity: Identity) -> None:
        self._engine, self._identity = engine, identity

    def prepare(self, body: CompletionBody) -> Reply:
        if body.best_of not in (1, body.n):
            raise Refusal("best_of is not supported; ask for n answers with logprobs", "best_of")
        if body.echo and body.logprobs is not None:
            raise Refusal(
                "a prompt's logprobs are not supported; leave out echo or logprobs", "echo"
            )
        settings, target = settings_for(body, body.max_tokens, body.logprobs), self._engine.target
        choices = []
        for prompt in body.prompts:
            for choice in range(body.n):
                sequence = self._engine.inputs.for_text(prompt, settings, choice=choice)
                text = prompt if isinstance(prompt, str) else target.tokenizer.decode(prompt)
                choices.append(TextChoice(sequence, target, body, text))
        return Reply(KIND, self._identity, body, choices)


class TextChoice(Choice):
    def __init__(
        self, sequence: Sequence, target: Target, body: CompletionBody, prompt: str
    ) -> None:
        super().__init__(sequence, target, body)
        self._echo, self._offset = prompt if body.echo else "", len(prompt)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def _text(self, text: str, completion: Completion | None) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + text}

    def _logprobs(self, entries: abc.Sequence[TokenLogprob]) -> Json:
        offsets, output = [], self._target.tokenizer.vocabulary.output
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(output(entry.token_id)))
        return {
            "tokens": [self._name(entry.token_id) for entry in entries],
            "token_logprobs": [max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [
                {
                    self._name(token): max(logprob, LEAST_LOGPROB)
                    for token, logprob in (*entry.top, (entry.token_id, entry.logprob))
                }
                for entry in entries
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """Names are keys here, so parts of characters need ones that differ."""
        spelling = self._target.tokenizer.vocabulary.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
