"""The fields of llama.cpp, ollama and vLLM, and those of one protocol when sent to another.

A field that would change the answer is translated into ours or refused, and never ignored.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from leadout.server.protocols.fields import Json
from leadout.server.refusals import Refusal

NO_LIMIT = 2**31 - 1  # tokens; the context ends the answer long before
TOKEN_LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("max_new_tokens", "n_predict", "num_predict"),
)
# The names in each group mean the same. A route takes all of them if it has one of them.
SYNONYMS = (
    TOKEN_LIMITS,
    ("stop", "stop_sequences"),
    ("n", "n_cmpl"),
    ("repetition_penalty", "repeat_penalty"),
    ("regex", "guided_regex"),
    ("grammar", "guided_grammar"),
)
PENALTIES = MappingProxyType(
    {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
)
# Fields that are refused unless the route supports them, each with its no-op values. Those are
# accepted, because clients send them with every request.
HARMLESS_VALUES: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "best_of"), (1,)),
        **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "top_a"), (0,)),
        **dict.fromkeys(("dry_multiplier", "xtc_probability", "no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("n_indent", "n_probs", "top_logprobs"), (0,)),
        **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
        **dict.fromkeys(("thinking_budget_tokens", "thinking_token_budget"), (-1,)),
        **dict.fromkeys(("use_beam_search", "grammar_lazy", "post_sampling_probs"), (False,)),
        **dict.fromkeys(("include_stop_str_in_output", "return_tokens_as_token_ids"), (False,)),
        **dict.fromkeys(("add_special_tokens", "continue_final_message", "echo", "raw"), (False,)),
        **dict.fromkeys(("do_sample", "skip_special_tokens", "include_reasoning"), (True,)),
        **dict.fromkeys(("samplers", "stop_token_ids", "bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("documents", "images", "image_data", "lora", "tools"), ([],)),
        **dict.fromkeys(("system", "instructions", "suffix", "template"), ("",)),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_embeds"), ()),
        **dict.fromkeys(("messages", "input", "prompt", "previous_response_id"), ()),
        **dict.fromkeys(("structural_tag", "output_format"), ()),
        "response_format": ({"type": "text"},),
        "logprobs": (False,),
        "min_keep": (0, 1),
    }
)
ADVICE = MappingProxyType(
    {
        "lora": "merge the adapter into the model, and serve the result",
        "images": "leadout reads text only",
        "image_data": "leadout reads text only",
        "do_sample": "set temperature to 0",
        "messages": "send a chat to /v1/chat/completions",
        "input": "send it to /v1/responses",
        "prompt": "send the text to /v1/completions",
        "raw": "send the text to /v1/completions",
        "return_tokens_as_token_ids": "use return_token_ids",
        "n_probs": "use logprobs",
        "stop_token_ids": "give the tokens' text in stop",
        "system": "send it as a message with the role system",
        "instructions": "send it as a message with the role system",
    }
)


def translated(body: Json, fields: Collection[str]) -> Json:
    """The body, with other servers' fields translated for a route that has these `fields`."""
    body = _without_nulls(body)
    if isinstance(body.get("options"), dict):  # where ollama keeps the sampling fields
        for name, value in _without_nulls(body.pop("options")).items():
            _put(body, name, value, f"options.{name}")
    if _is(body.get("seed"), -1):
        del body["seed"]
    if body.get("grammar") == "":
        del body["grammar"]
    _translate_unlimited(body)
    for source, name, value in [*_constraints(body, fields), *_thinking(body, fields)]:
        _put_nested(body, name, value, source)
    for names in SYNONYMS:
        ours = next((name for name in names if name in fields), None)
        for name in [name for name in names if name in body and name not in fields]:
            value = body.pop(name)
            if ours:
                _put(body, ours, value, name)
            elif value not in (1, [], ""):
                raise _unsupported(name)
    _check_penalty_window(body)
    if isinstance(adapters := body.get("lora"), list):  # a scale of 0 turns an adapter off
        body["lora"] = [a for a in adapters if not (isinstance(a, dict) and a.get("scale") == 0)]
    for name, harmless in HARMLESS_VALUES.items():
        if name in body and name not in fields and body.pop(name) not in harmless:
            raise _unsupported(name)
    return body


def _translate_unlimited(body: Json) -> None:
    """-1 means no limit and -2 the rest of the context, which are the same here."""
    given = [name for name in TOKEN_LIMITS if name in body]
    unlimited = [name for name in given if _is(body[name], -1) or _is(body[name], -2)]
    for name in unlimited:
        del body[name]
    if given and given == unlimited:
        body[given[0]] = NO_LIMIT


def _check_penalty_window(body: Json) -> None:
    """llama.cpp penalizes only the last repeat_last_n tokens: -1 is all of them, and 0 none."""
    window = body.pop("repeat_last_n", -1)
    if window == 0:
        body |= PENALTIES
    elif window != -1 and any(body.get(name, off) != off for name, off in PENALTIES.items()):
        raise Refusal(
            "penalties apply to the whole text here; set repeat_last_n to -1, or leave it out",
            "repeat_last_n",
        )


def _constraints(body: Json, fields: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """Removes the fields that constrain the answer. Yields each one's name, our name for it, and
    its value."""
    asked = [
        (name, kind, body.pop(name))
        for name, kind in (
            *(("json_schema", "json"), ("guided_json", "json"), ("format", "json")),
            ("guided_choice", "choice"),
        )
        if name in body
    ]
    if isinstance(body.get("structured_outputs"), dict):
        kinds = _without_nulls(body.pop("structured_outputs"))
        asked += [(f"structured_outputs.{kind[:40]}", kind, kinds[kind]) for kind in kinds]
    for name in ("response_format", "output_format"):  # llama.cpp's, and Anthropic's older field
        if isinstance(form := body.get(name), dict) and form.get("schema") is not None:
            asked.append((name, "json", body.pop(name)["schema"]))
    for source, kind, value in asked:
        if value is False or value == "":
            continue
        if kind in ("regex", "grammar"):
            yield source, kind, value
        elif kind == "choice" and value and _is_texts(value):
            yield (
                source,
                "regex",
                "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", v) for v in value),
            )
        elif kind == "json_object" or (kind, value) == ("json", "json"):
            yield source, *_schema_field({"type": "object"}, fields)
        elif kind == "json" and isinstance(value, dict):
            yield source, *_schema_field(value, fields)
        elif kind == "json":
            raise Refusal(f"{source} takes a JSON schema, as an object; send it so", source)
        else:
            raise _unsupported(source)


def _schema_field(schema: Json, fields: Collection[str]) -> tuple[str, Json]:
    if "response_format" in fields:
        return "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}
    parent = "text" if "text" in fields else "output_config"
    return f"{parent}.format", {"type": "json_schema", "schema": schema}


def _thinking(body: Json, fields: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """As `_constraints`, for the fields that switch thinking or set its effort."""
    if "chat_template_kwargs" not in fields:  # a raw prompt has no chat template
        return
    effort = "reasoning.effort" if "reasoning" in fields else "output_config.effort"
    effort = "reasoning_effort" if "reasoning_effort" in fields else effort
    for name in ("think", "enable_thinking", "reasoning_effort", "reasoning", "thinking"):
        if name not in body or name in fields:
            continue
        match body.pop(name):
            case bool(on) | {"enabled": bool(on)}:
                yield name, "chat_template_kwargs.enable_thinking", on
            case {"budget_tokens": int()} | {"max_tokens": int()}:
                raise Refusal(f"{name} takes no budget on this route; use /v1/messages", name)
            case {"type": "enabled" | "adaptive" | "disabled" as kind}:
                yield name, "chat_template_kwargs.enable_thinking", kind != "disabled"
            case str(level) | {"effort": str(level)}:
                yield name, effort, level
            case dict():  # such as a kind of summary, which changes no token
                pass
            case _:
                raise _unsupported(name)


def _put_nested(body: Json, path: str, value: Any, source: str) -> None:
    parent, _, name = path.rpartition(".")
    if not parent:
        _put(body, name, value, source)
    elif isinstance(body.setdefault(parent, {}), dict):  # anything else is refused later
        body[parent] = _without_nulls(body[parent])
        _put(body[parent], name, value, source)


def _put(body: Json, name: str, value: Any, source: str) -> None:
    if body.setdefault(name, value) != value:
        raise Refusal(f"{source[:80]} and {name[:80]} differ; give one", source[:80])


def _unsupported(name: str) -> Refusal:
    advice = ADVICE.get(name, "leave it out")
    return Refusal(f"{name} is not supported here; {advice}", name, code="unknown_parameter")


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _is(value: object, number: int) -> bool:
    return type(value) is int and value == number


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
