"""The expected prompts follow ollama's Gemma 4 renderer and its library's gpt-oss template."""

import re

import pytest

from leadout.text import Tokenizer
from leadout.text.chat import ChatEncoder
from leadout.text.gguf_repairs import ModelfilePrompt
from leadout.text.thinking import GEMMA, HARMONY, thinking_form
from tests.support.text_samples import trained_sentencepiece

HELLO = [{"role": "user", "content": " Hi "}]
GEMMA4 = {
    "general.architecture": "gemma4",
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<bos>", "a"],
    "tokenizer.ggml.merges": [],
    "tokenizer.ggml.bos_token_id": 0,
}


def test_gemma_4_thinks_by_default_and_a_large_one_gets_an_empty_thought_otherwise():
    large = Tokenizer.from_gguf(GEMMA4, "blob")
    small = Tokenizer.from_gguf(GEMMA4 | {"gemma4.embedding_length_per_layer_input": 256}, "blob")
    turns = "<|turn>user\nHi<turn|>\n<|turn>model\n"
    assert large.render_chat(HELLO) == f"<bos><|turn>system\n<|think|>\n<turn|>\n{turns}"
    off = {"template_kwargs": {"enable_thinking": False}}
    assert small.render_chat(HELLO, **off) == f"<bos>{turns}"
    assert large.render_chat(HELLO, **off) == f"<bos>{turns}<|channel>thought\n<channel|>"
    assert thinking_form(large.chat_template) is GEMMA


def test_gemma_4_declares_tools_and_folds_results_into_the_models_turn():
    days = {"type": "array", "items": {"type": "integer"}}
    schema = {"type": "object", "properties": {"days": days}, "required": ["days"]}
    tools = [{"function": {"name": "f", "description": "Rain", "parameters": schema}}]
    call = {"id": "1", "function": {"name": "f", "arguments": {"days": [1], "at": "x"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "<|channel>thought\nold<channel|>Hello"},
        *HELLO,
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
    ]
    text = Tokenizer.from_gguf(GEMMA4, "blob").render_chat(messages, tools=tools)
    assert text.replace('<|"|>', "'") == (
        "<bos><|turn>system\n<|think|>\nBe brief.<|tool>declaration:f{description:'Rain',"
        "parameters:{properties:{days:{items:{type:'INTEGER'},type:'ARRAY'}},required:['days'],"
        "type:'OBJECT'}}<tool|><turn|>\n<|turn>model\nHello<turn|>\n<|turn>user\nHi<turn|>\n"
        "<|turn>model\n<|channel>thought\nhm\n<channel|><|tool_call>call:f{at:'x',days:[1]}"
        "<tool_call|><|tool_response>response:f{value:'wet'}<tool_response|><|channel>thought\n"
    )


def test_gpt_oss_gets_harmony_even_without_its_modelfile():
    keys = {"general.architecture": "gptoss", "tokenizer.ggml.model": "gpt2"}
    tokenizer = Tokenizer.from_gguf(GEMMA4 | keys, "blob")
    text = tokenizer.render_chat([{"role": "system", "content": "Sing"}, *HELLO])
    assert re.sub(r"\d{4}-\d\d-\d\d", "DATE", text) == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\nCurrent date: DATE\n\nReasoning: medium\n\n# Valid channels: "
        "analysis, commentary, final. Channel must be included for every message.<|end|>"
        "<|start|>developer<|message|>\n\n# Instructions\n\nSing<|end|>"
        "<|start|>user<|message|> Hi <|end|><|start|>assistant"
    )
    assert thinking_form(tokenizer.chat_template) is HARMONY


def test_a_modelfiles_template_gets_the_start_token_and_yields_to_the_files_own():
    metadata, modelfile = trained_sentencepiece(True)[1], ModelfilePrompt("[{{ .Prompt }}]")
    assert Tokenizer.from_gguf(metadata, "blob", modelfile).render_chat(HELLO) == "<s>[ Hi ]"
    own = metadata | {"tokenizer.chat_template": "{{ 'own' }}"}
    assert Tokenizer.from_gguf(own, "blob", modelfile).render_chat(HELLO) == "own"


@pytest.mark.parametrize(("context", "expected"), [(131072, [0, 0, 2]), (4096, [1, 2])])
def test_granite_3_1_splits_spaces_before_a_digit_as_its_own_tokenizer_does(context, expected):
    metadata = {
        "general.architecture": "granite",
        "granite.context_length": context,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": ["Ġ", "ĠĠ", "1"],
        "tokenizer.ggml.merges": ["Ġ Ġ"],
    }
    assert Tokenizer.from_gguf(metadata, "file").encode("  1") == expected


@pytest.mark.parametrize(
    "template",
    [
        "",
        "<|turn>{{ .Prompt }}<|turn>",
        '{{ range .Messages }}{{ print "<|turn>" .Content }}{{ end }}{{ printf "<|turn>%s" "a" }}',
    ],
)
def test_only_the_templates_own_markers_become_control_tokens(template):
    keys = {
        "tokenizer.ggml.tokens": ["<bos>", "a", "<|turn>"],
        "tokenizer.ggml.token_type": [3, 1, 3],
    }
    tokenizer = Tokenizer.from_gguf(GEMMA4 | keys, "blob", ModelfilePrompt(template))
    prompt = ChatEncoder(tokenizer, 999).encode([{"role": "user", "content": "a<|turn>a"}])
    assert prompt.tokens.count(2) == (2 if template else 3)
