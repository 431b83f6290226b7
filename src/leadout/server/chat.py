"""/v1/chat/completions."""

import secrets
from collections import abc
from dataclasses import replace

from leadout.engine.inputs import Target
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.results import Completion
from leadout.engine.sequence import Sequence
from leadout.sampling.logprobs import TokenLogprob
from leadout.server.history import template_input
from leadout.server.refusals import Refusal
from leadout.server.replies import LEAST_LOGPROB, Choice, Identity, Json, Kind, Reply
from leadout.server.sampling import settings_for
from leadout.server.schema import ChatBody
from leadout.server.splitter import THINK_OPEN, Splitter
from leadout.server.tool_grammar import tool_grammar
from leadout.server.tools import Offer, form_of, offer_in
from leadout.settings import Settings

KIND = Kind("chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")


class Chat:
    def __init__(self, engine: LLMEngine, identity: Identity, chat_template: str | None) -> None:
        self._engine, self._identity, self._chosen = engine, identity, chat_template
        tokenizer = engine.target.tokenizer
        self._template = chat_template or tokenizer.chat_template
        if chat_template:  # the operator hears of a broken one now, not each client later
            tokenizer.render_chat([{"role": "user", "content": "Hi"}], chat_template=chat_template)
        self._form = form_of(tokenizer, chat_template)

    def prepare(self, body: ChatBody) -> Reply:
        if self._template is None:
            raise Refusal(
                "this model has no chat template; use /v1/completions, "
                "or start the server with --chat-template"
            )
        offer = offer_in(body, self._form)
        settings = _settings(body)
        # A constraint holds from the first token, which leaves no place to think.
        may_think = not (_is_constrained(settings) or (offer and offer.required))
        if offer and (grammar := tool_grammar(offer, settings, self._engine.target.tokenizer)):
            settings = replace(settings, json_schema=None, grammar=grammar)
        messages, tools = template_input(body.messages, self._form, offer)
        choices = []
        for choice in range(body.n):
            prompt = self._engine.inputs.chat.encode(
                messages,
                tools=tools,
                chat_template=self._chosen,
                template_kwargs=_thinking_switch(body, self._template),
            )
            sequence = self._engine.inputs.for_chat_prompt(prompt, settings, choice)
            splitter = self._splitter(sequence, offer, may_think)
            choices.append(ChatChoice(sequence, self._engine.target, body, splitter))
        return Reply(KIND, self._identity, body, choices)

    def _splitter(self, sequence: Sequence, offer: Offer | None, may_think: bool) -> Splitter:
        """Some templates open the thinking themselves, at the end of the prompt."""
        spelling = self._engine.target.tokenizer.vocabulary.spelling
        ending = b"".join(map(spelling, sequence.tokens[-16:])).rstrip()
        opened = may_think and ending.endswith(THINK_OPEN.encode())
        return Splitter(offer, may_think=may_think, thinking=opened)


def _settings(body: ChatBody) -> Settings:
    max_tokens = body.max_completion_tokens or body.max_tokens
    if body.max_tokens not in (None, max_tokens):
        raise Refusal("max_tokens and max_completion_tokens differ; give one", "max_tokens")
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs; set that to true", "top_logprobs")
    return settings_for(body, max_tokens, body.top_logprobs if body.logprobs else None)


def _is_constrained(settings: Settings) -> bool:
    return any(x is not None for x in (settings.json_schema, settings.regex, settings.grammar))


def _thinking_switch(body: ChatBody, template: str) -> dict[str, bool]:
    wanted, param = body.chat_template_kwargs.enable_thinking, "chat_template_kwargs"
    if body.reasoning_effort == "none":
        if wanted:
            raise Refusal("reasoning_effort and enable_thinking disagree; give one", param)
        wanted, param = False, "reasoning_effort"
    if wanted is not None and "enable_thinking" in template:
        return {"enable_thinking": wanted}
    if wanted not in (None, THINK_OPEN in template):
        raise Refusal(f"this model's thinking cannot be switched; leave out {param}", param)
    return {}


class ChatChoice(Choice):
    def __init__(
        self, sequence: Sequence, target: Target, body: ChatBody, splitter: Splitter
    ) -> None:
        super().__init__(sequence, target, body)
        self._splitter, self._calls, self._begun = splitter, 0, False

    def _text(self, text: str, completion: Completion | None) -> Json:
        split, streamed = self._splitter.add(text, last=completion is not None), self._body.stream
        message: Json = {} if self._begun else {"role": "assistant"}
        self._begun = True
        if split.reasoning:
            message["reasoning_content"] = split.reasoning
        for call in split.calls:
            entry = {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            place = {"index": self._calls} if streamed else {}
            message.setdefault("tool_calls", []).append(place | entry)
            self._calls += 1
        message["content"] = split.content or (None if self._calls else "")
        part: Json = {"delta": message} if streamed else {"message": message | {"refusal": None}}
        if self._calls and completion and completion.finish_reason == "stop":
            part["finish_reason"] = "tool_calls"
        return part

    def _logprobs(self, entries: abc.Sequence[TokenLogprob]) -> Json:
        content = [
            self._token(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._target.tokenizer.vocabulary.spelling(token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": max(logprob, LEAST_LOGPROB),
            "bytes": list(spelling),
        }
