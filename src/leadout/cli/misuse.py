"""Advice for command lines that are spelled as other programs spell them."""

import re
import shlex
from collections.abc import Sequence

_MODEL = re.compile(r"(?a)(ollama:|hf\.co/)\S+|\S+\.gguf|[\w.-]+/[\w.-]*[A-Za-z][\w.:-]*\d[\w.:-]*")
_OLLAMA_NAME = re.compile(r"(?a)[a-z][\w.-]*(\d[\w.-]*|:[\w.-]+)")
_OTHER_VERBS = {
    "list": "leadout models",
    "ls": "leadout models",
    "pull": "leadout models pull NAME",
    "download": "leadout models pull NAME",
}


def looks_like_model(text: str) -> bool:
    return bool(_MODEL.fullmatch(text) or _OLLAMA_NAME.fullmatch(text))


def model_flag(name: str) -> str:
    is_ollamas = re.fullmatch(r"[a-z][\w.:-]*", name) and not _MODEL.fullmatch(name)
    return f"--model {shlex.quote('ollama:' + name if is_ollamas else name)}"


def for_unknown_word(arguments: Sequence[str]) -> str | None:
    if arguments and (ours := _OTHER_VERBS.get(arguments[0])):
        return f"there is no command {arguments[0]!r}; use `{ours}`"
    if any(argument.startswith(("--lora", "--enable-lora", "--adapter")) for argument in arguments):
        return (
            "leadout loads no adapters; merge yours into the model (PEFT's merge_and_unload, or "
            "llama.cpp's llama-export-lora), and give the result as --model"
        )
    return None


def for_extra_words(arguments: Sequence[str], extra: Sequence[str]) -> str:
    if arguments[0] == "models":
        return "`leadout models` lists the models; after it, give only pull NAME, clear or --json"
    problem = f"there is no place for {' '.join(extra)[:80]!r}"
    quoting = "put quotes around text of several words"
    command, first = arguments[0], "".join(arguments[1:2])
    is_one_word = re.fullmatch(r"[^\s-]\S{0,200}", first)
    takes_model = command in ("run", "chat", "serve", "bench", "plan")
    may_be_model = looks_like_model(first) or (is_one_word and len(extra) == 1)
    if not (takes_model and may_be_model) or "--model" in arguments:
        return f"{problem}; {quoting}"
    line = f"leadout {command} {model_flag(first)}" + ' "PROMPT"' * (command == "run")
    if command == "run" and not looks_like_model(first):
        return f"{problem}; {quoting}, or if {first!r} is a model, write: {line}"
    return f"the model is given with --model; write: {line}"
