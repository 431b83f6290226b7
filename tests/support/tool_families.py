"""Each model family's way to think and to call tools, with a short template that writes it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers

from tests.support.tiny_models import write_llama
from tests.support.tiny_tokenizer import write_tokenizer


@dataclass(frozen=True)
class Family:
    form: str  # as the server names it
    template: str | None
    call: Callable[[str, dict], str]
    markers: tuple[str, ...] = ()
    joiner: str | None = ""  # None if an answer has only one call
    around: str = "{}"
    thought: str | None = None
    header: str = ""  # before an answer's words

    def calls(self, *calls):
        return self.around.format((self.joiner or "").join(self.call(*call) for call in calls))

    def write_model(self, folder, special=True):
        """With its markers as special tokens, as ordinary added tokens, or (None) as text."""
        write_llama(folder, max_position_embeddings=8192)
        if special is not None:
            write_tokenizer(folder, 300 - len(self.markers))
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            (backend.add_special_tokens if special else backend.add_tokens)(list(self.markers))
            backend.save(str(folder / "tokenizer.json"))
        return folder


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def as_json(name, arguments):
    return dumps({"name": name, "arguments": arguments})


def as_xml(name, arguments):
    values = {key: v if isinstance(v, str) else dumps(v) for key, v in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def template(call="", *, first="", turn="", last=""):
    """`call` sees the function as f."""
    return (
        first + "{{ tools | tojson if tools }}{% for m in messages %}" + turn + "[{{ m.role }}]"
        "{{ m.reasoning_content }}{{ m.thinking }}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
        "{% endfor %}[assistant]" + last
    )


THINKS = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '%s' }}"
ONE_CALL = "{{ raise_exception('one call') if m.tool_calls and m.tool_calls | length > 1 }}"
ALTERNATES = (
    "{% set said = messages | rejectattr('tool_calls') | map(attribute='role') "
    "| select('in', ['user', 'assistant']) %}{% for role in said %}"
    "{{ raise_exception('roles must alternate') if role != loop.cycle('user', 'assistant') }}"
    "{% endfor %}"
)
SHORT_ID = "{{ raise_exception('an id has 9 characters') if c.id | length != 9 }}"
TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
THOUGHT = "<think>\n{}\n</think>\n\n"

QWEN = Family(
    "Qwen",
    template("<tool_call>\n{{ f | tojson }}\n</tool_call>", last=THINKS % ""),
    lambda *call: f"<tool_call>\n{as_json(*call)}\n</tool_call>",
    TAGS,
    joiner="\n",
    thought=THOUGHT,
)
FAMILIES = {
    "generic": Family("generic", None, as_json, (), ", ", "<tool_call>[{}]</tool_call>"),
    "qwen": QWEN,
    "smollm3": Family(
        "SmolLM3",
        template(
            first='<tool_call>\n{"name": <function-name>, "arguments": <object>}', last=THINKS % ""
        ),
        QWEN.call,
        TAGS,
        joiner="\n",
        thought=THOUGHT,
    ),
    "qwen3.5": Family(
        "Qwen3.5",
        template(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            last=THINKS % "<think>\\n",
        ),
        as_xml,
        TAGS,
        joiner="\n",
        thought=THOUGHT,
    ),
    "llama3": Family(
        "Llama 3",
        template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', turn=ONE_CALL
        ),
        lambda name, arguments: dumps({"name": name, "parameters": arguments}),
        joiner=None,
    ),
    "granite": Family(
        "Granite",
        template(first="{{ 'Write <|tool_call|> followed by a JSON list.' if tools }}"),
        as_json,
        ("<|tool_call|>",),
        ", ",
        "<|tool_call|>[{}]",
    ),
    "mistral list": Family(
        "Mistral",
        template(SHORT_ID + "[TOOL_CALLS][{{ f | tojson }}]", first=ALTERNATES),
        as_json,
        ("[TOOL_CALLS]",),
        ", ",
        "[TOOL_CALLS][{}]",
    ),
    "mistral": Family(
        "Mistral",
        template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            first=ALTERNATES + "Think between [THINK] and [/THINK].",
        ),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{dumps(arguments)}",
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
        thought="[THINK]{}[/THINK]",
    ),
    "gemma4": Family(
        "Gemma 4",
        template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | items %}"
            "{{ k }}:{{ v }}{% endfor %}}<tool_call|>",
            last="{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}",
        ),
        lambda name, arguments: f"<|tool_call>call:{name}{as_gemma(arguments)}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Family(
        "Harmony",
        template(
            " to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}",
            first="Reasoning: {{ reasoning_effort }}{# <|channel|>analysis<|message|> #}",
            turn=ONE_CALL,
        ),
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            + dumps(arguments)
        ),
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        joiner=None,
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        header="<|channel|>final<|message|>",
    ),
}
