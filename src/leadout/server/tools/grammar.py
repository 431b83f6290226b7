"""The grammar of a chat's answer: a thought, and then well-formed calls or JSON."""

import json
from collections.abc import Mapping
from typing import Any

from leadout.server.bodies import check_size
from leadout.server.refusals import Refusal
from leadout.server.requests import Offer
from leadout.server.tools.form import ToolForm
from leadout.server.tools.rules import ANY_TEXT, Rules
from leadout.text import Tokenizer
from leadout.text.chat import ChatPrompt


def answer_grammar(
    tokenizer: Tokenizer,
    prompt: ChatPrompt,
    form: ToolForm,
    offer: Offer | None,
    schema: Mapping[str, Any] | str | None,
) -> str | None:
    """None if the answer is unconstrained, or if `schema` alone is enough."""
    is_free = schema is None and not (offer and offer.required)
    if is_free and not (offer and any(function.strict for function in offer.functions)):
        return None
    if offer is None and prompt.thought == "unexpected":
        return None
    rules, thinking = Rules(tokenizer), prompt.thinking
    header = rules.literal(thinking.answer_opening) if thinking and thinking.answer_opening else ""
    options = []
    if offer:
        offer = offer.with_only_strict_schemas() if is_free else offer
        check_size([function.parameters for function in offer.functions], "tools")
    if offer and is_free:
        options = _words_or_calls(rules, form, offer, header)
    elif offer:
        options.append(f"{rules.literal(form.opening)} {form.grammar(rules, offer)}")
    if schema is not None and not (offer and offer.required):
        if offer and not form.opening:
            raise Refusal(
                "this model's calls cannot be told from an answer in JSON; "
                "leave out response_format, or set tool_choice to none or required",
                "response_format",
            )
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        options.append(f"{header} {rules.json(parsed)}")
    return rules.grammar(f"{_thought(rules, prompt, is_free)} {rules.either(options)}")


def _words_or_calls(rules: Rules, form: ToolForm, offer: Offer, header: str) -> list[str]:
    calls = form.grammar(rules, offer)
    if not form.opening:
        return [calls, r"/\s*[^\s{](?s:.*)/"]
    opening = rules.literal(form.opening) if header else rules.text_through(form.opening)
    return [f"{header} {ANY_TEXT}", f"{opening} {calls}"]


def _thought(rules: Rules, prompt: ChatPrompt, is_free: bool) -> str:
    form = prompt.thinking
    if form is None or prompt.thought == "unexpected":
        return ""
    after = rules.literal(form.resumption) if form.resumption else r"/\n{0,2}/"
    rest = f"{rules.text_through(form.closing)} {after}"
    if prompt.thought == "open":
        return rest
    if is_free and not form.answer_opening and not rules.starts_with_token(form.opening):
        return ""  # such a thought is part of the free text
    return f"({rules.literal(form.opening)} {rest})?"
