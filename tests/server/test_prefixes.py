"""An agent's prompt is read once: from turn to turn, and across a restart."""

from functools import partial

import pytest

from tests.support.dictated import CITY, Dictated
from tests.support.reply_shapes import HELLO, MESSAGES
from tests.support.tiny_models import write_gemma3, write_llama
from tests.support.tiny_recent_models import write_qwen3_5
from tests.support.tool_families import QWEN

WRITERS = [write_llama, partial(write_gemma3, sliding_window=40), write_qwen3_5]
SYSTEM = "the rain in the north, the rain in the south. " * 10
# It shows earlier thoughts in other words than the model wrote, as real templates often do.
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def test_a_system_prompt_survives_a_restart(launch, tmp_path, tiny_pairs):
    replies = []
    for _ in range(2):
        server = launch("--prefix-store", tmp_path, "--draft", tiny_pairs["llama"][1])
        request = {"model": "a", "system": SYSTEM, "messages": HELLO, "max_tokens": 20}
        replies.append(server.anthropic.messages.create(**request, extra_body={"seed": 1}))
        server.process.terminate()
        assert server.process.wait() == 0
    cold, again = (reply.usage for reply in replies)
    assert cold.cache_read_input_tokens == 0
    assert again.cache_read_input_tokens == (cold.input_tokens - 1) // 32 * 32 > 100
    assert replies[0].content == replies[1].content


@pytest.mark.parametrize("write", WRITERS, ids=["full attention", "windows", "recurrent"])
def test_ten_turns_with_tools_and_thoughts_prefill_little_that_is_not_new(write, tmp_path):
    model = Dictated(write(tmp_path, max_position_embeddings=8192), TEMPLATE)
    model.answer = QWEN.thought.format("Where?") + QWEN.calls(("weather", {"city": "Oslo"}))
    messages, prefilled = [*HELLO], 0
    body = {"system": SYSTEM, "messages": messages, "max_tokens": 200}
    body["tools"] = [{"name": "weather", "input_schema": CITY}]
    with model.http as http:
        for turn in range(10):
            reply = http.post(MESSAGES, json=body).json()
            thought, use = reply["content"]
            assert (thought["thinking"], use["input"]) == ("Where?", {"city": "Oslo"})
            result = {
                "type": "tool_result",
                "tool_use_id": use["id"],
                "content": f"{turn} {SYSTEM}",
            }
            messages += [{"role": "assistant", "content": [thought, use]}]
            messages += [{"role": "user", "content": [result]}]
            prefilled += reply["usage"]["input_tokens"]
    new = reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
    assert new <= prefilled <= 1.2 * new
