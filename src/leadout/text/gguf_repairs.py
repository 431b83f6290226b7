"""Repairs missing or wrong tokenizer metadata in a GGUF file.

ollama builds some tokenizers and chat formats into its own code, and keeps other chat formats in
the model's Modelfile.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from leadout.errors import LeadoutError
from leadout.text.vocabulary import TokenizerParts

_PRE, _TEMPLATE = "tokenizer.ggml.pre", "tokenizer.chat_template"
_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
# Each architecture's pre-tokenizer, for a file that names none or "default".
_PRE_TOKENIZERS = MappingProxyType(
    {
        **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
        **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
        "gpt-oss": "gpt-4o",
        "mistral3": "tekken",
    }
)
_GRANITE_CONTEXT = 131072
# Gemma 3 has no system role: that text goes before the first user message.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}"
    "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in (messages[1:] if system else messages) %}"
    "{% set role = 'model' if turn.role == 'assistant' else 'user' %}"
    "{{ '<start_of_turn>' + role + '\\n' + (system if loop.first else '') }}"
    "{{ turn.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class ModelfilePrompt:
    """What an ollama model's Modelfile says about its prompts."""

    template: str = ""  # in Go's template language
    renderer: str = ""  # the name of a chat format that is built into ollama
    system: str = ""
    messages: tuple[Mapping[str, Any], ...] = ()  # that open every conversation


def completed_metadata(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    architecture, model = metadata.get("general.architecture"), metadata.get("tokenizer.ggml.model")
    if architecture == "gemma3" and model == "llama" and _SPACE_PREFIX not in metadata:
        return {_SPACE_PREFIX: False, _TEMPLATE: _GEMMA3_TEMPLATE, **metadata}
    if architecture == "gemma4" and model == "llama":
        return {**metadata, "tokenizer.ggml.model": "gemma4"}
    if architecture == "gptoss":
        return {**metadata, _PRE: "gpt-4o"}
    # The converter takes Granite 3.1 and later for StarCoder, but their tokenizers do not split off
    # digits first. Their long context tells them from Granite 3.0.
    is_granite = architecture in ("granite", "granitemoe") and metadata.get(_PRE) == "refact"
    if is_granite and metadata.get(f"{architecture}.context_length") == _GRANITE_CONTEXT:
        return {**metadata, _PRE: "gpt-2"}
    if metadata.get(_PRE, "") not in ("", "default"):
        return metadata
    if architecture == "llama" and _has_llama3_markers(metadata.get("tokenizer.ggml.tokens")):
        return {**metadata, _PRE: "llama-bpe"}
    usual = _PRE_TOKENIZERS.get(str(architecture))
    return {**metadata, _PRE: usual} if usual else metadata


def with_ollamas_prompt(
    parts: TokenizerParts, metadata: Mapping[str, Any], modelfile: ModelfilePrompt
) -> TokenizerParts:
    """`metadata` is the file's own. A chat template in the file outranks the Modelfile's."""
    templates = dict(parts.chat_templates)
    if not templates and (template := _ollamas_template(parts, metadata, modelfile)):
        templates["default"] = template
    return replace(
        parts, chat_templates=templates, system=modelfile.system, opening=modelfile.messages
    )


def _has_llama3_markers(tokens: object) -> bool:
    return isinstance(tokens, list) and "<|begin_of_text|>" in tokens and "<|eot_id|>" in tokens


def _ollamas_template(
    parts: TokenizerParts, metadata: Mapping[str, Any], modelfile: ModelfilePrompt
) -> str | None:
    architecture, renderer = metadata.get("general.architecture"), modelfile.renderer
    # A base model's template is the prompt alone, which is the same as having none.
    if not renderer and "".join(modelfile.template.split()) not in ("", "{{.Prompt}}"):
        from leadout.text.go_template import to_jinja

        try:
            template = to_jinja(modelfile.template)
        except LeadoutError as error:
            return _refusal(f"the Modelfile's TEMPLATE cannot be used, as {error}")
        # ollama's tokenizer adds the start token, which Jinja templates write themselves.
        starts = "bos_token" in parts.named_ids and parts.encode("", True)[:1] == [
            parts.named_ids["bos_token"]
        ]
        return "{{ bos_token }}" * starts + template
    is_ollamas_gemma4 = architecture == "gemma4" and metadata["tokenizer.ggml.model"] == "llama"
    if renderer.startswith("gemma4") or is_ollamas_gemma4:
        # The small models, E2B and E4B, are those with embeddings for each layer.
        by_size = not metadata.get("gemma4.embedding_length_per_layer_input")
        is_large = {"gemma4-small": False, "gemma4-large": True}.get(renderer, by_size)
        return f"{{%- set is_large = {is_large} -%}}{_built_in('gemma4')}"
    if architecture == "gptoss":
        return _built_in("gptoss")
    if renderer:
        return _refusal(f"this model's format, {renderer[:40]}, exists only in ollama's code")
    return None


def _built_in(name: str) -> str:
    return (Path(__file__).with_name("templates") / f"{name}.jinja").read_text("utf-8")


def _refusal(cause: str) -> str:
    """A template that always raises. Chats then get a clear error, and raw prompts still work."""
    message = f"{cause}; give the original model's template with --chat-template"
    return f"{{{{ raise_exception({json.dumps(message)}) }}}}{{{{ tools }}}}"
