import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from leadout import sandbox
from leadout.errors import LeadoutError
from leadout.text import Tokenizer
from tests.support.text_samples import SMOLLM, edit_json, hub_folder

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'more'"}}]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "{{ 1 + 1 }} 🙂\u2028?"},
    {"role": "assistant", "content": "Two."},
    {"role": "user", "content": "Why?"},
]
EVERY_FEATURE = """{{ bos_token }}{{ strftime_now("%%") }}{{ tools | tojson(indent=2) }}
{% for turn in messages %}
    {% if turn.role == "system" %}{% continue %}{% endif %}
    {% if loop.last and not thinking %}{% break %}{% endif %}
    {% generation %}{{ turn | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% set ns = namespace(text="<a> " ~ 1 ~ missing) %}{{ ns.other is defined }}
{{ ns.text + ("<" | safe) + "&" }}{{ "{:>4}|{x}".format(2.5, x=[1]) }}{{ "%03d" % 7 }}
{{ messages | join(", ", "role") | title | center(50) }}{{ " a  b ".rsplit(None, 1) }}
{{ messages[0].content.replace("", "-", 2).partition(" ") }}{{ "a\\n\\nb" | indent(first=true) }}
{% if add_generation_prompt %}{{ pad_token }}{{ unk_token }}{% endif %}
"""


def test_prompts_equal_transformers():
    ours = Tokenizer.from_folder(hub_folder(SMOLLM))
    oracle = AutoTokenizer.from_pretrained(hub_folder(SMOLLM))

    def expected(messages, **options):
        return oracle.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **options
        )

    for messages in (HELLO, CONVERSATION):
        assert ours.render_chat(messages) == expected(messages)
    options = {"tools": TOOLS, "chat_template": EVERY_FEATURE}
    for thinking in (False, True):
        prompt = ours.render_chat(CONVERSATION, template_kwargs={"thinking": thinking}, **options)
        assert prompt == expected(CONVERSATION, thinking=thinking, **options)


def test_text_parts_are_joined(tiny):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert tiny.render_chat([{"role": "user", "content": parts}]) == HELLO_PROMPT


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("Hello", "non-empty list"),
        (["Hello"], r"messages\[0\] must be an object"),
        ([{"content": "Hello"}], "needs a role"),
        ([{"role": "user"}], "needs content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "is not text"),
        ([{"role": "user", "content": "\udc00"}], "surrogate"),
    ],
)
def test_bad_messages_are_refused(tiny, messages, cause):
    with pytest.raises(LeadoutError, match=cause):
        tiny.render_chat(messages)


def test_a_huge_chat_is_refused_before_rendering(tiny):
    with pytest.raises(LeadoutError, match="over the limit"):
        tiny.render_chat([{"role": "user", "content": "x" * 2**25}])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS}, "never reads 'tools'"),
        ({"tools": "weather"}, "list of objects"),
        ({"template_kwargs": {"enable_thinking": False}}, "never reads 'enable_thinking'"),
        ({"template_kwargs": {"messages": []}}, "its own argument"),
        ({"template_kwargs": {"when": object()}}, "JSON"),
        ({"chat_template": "chatml.jinja"}, "text of a Jinja template"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tiny, options, cause):
    with pytest.raises(LeadoutError, match=cause):
        tiny.render_chat(HELLO, **options)


def test_no_template_points_to_raw_generation(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(LeadoutError, match=r"--raw.*chat_template="):
        Tokenizer.from_folder(folder).render_chat(HELLO)


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (LOOPS.replace("BODY", ""), "ran for more than"),
        ("{{ 9 ** (9 ** 9) }}", "ran for more than"),
        (LOOPS.replace("BODY", "x" * 100), "far more text"),
        ("{{ 'x' * 10 ** 10 }}", "memory|ran for more than"),
        ("{{ 'x'.center(10 ** 10) }}", "memory|ran for more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% for %}", "syntax error on line 1"),
        ("{{ raise_exception('roles\\nmust\\x1balternate') }}", "roles must alternate"),
    ],
)
def test_a_bad_template_ends_in_one_line_from_any_thread(folder, monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 0.5)
    tokenizer = Tokenizer.from_folder(folder)
    with ThreadPoolExecutor(1) as pool:
        render = pool.submit(tokenizer.render_chat, HELLO, chat_template=template)
    with pytest.raises(LeadoutError, match=rf"\Athe chat template .*({cause}).*\Z"):
        render.result()
    assert tokenizer.render_chat(HELLO) == HELLO_PROMPT


def test_the_time_limit_grows_with_the_square_of_the_messages(tiny, monkeypatch):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 0.04)
    with pytest.raises(LeadoutError, match=r"ran for more than 0\.2 seconds"):
        tiny.render_chat(HELLO * 2048, chat_template=LOOPS.replace("BODY", ""))


def test_threads_get_their_own_prompts(tiny):
    def render(number):
        return tiny.render_chat([{"role": "user", "content": str(number)}])

    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(render, range(100)))
    assert prompts == [HELLO_PROMPT.replace("Hello", str(number)) for number in range(100)]


def test_an_interrupted_render_leaves_no_stale_reply(tiny, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(sandbox.select, "poll", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tiny.render_chat(CONVERSATION)
    assert tiny.render_chat(HELLO) == HELLO_PROMPT


def test_a_fork_and_its_parent_both_render(tiny):
    def check():
        assert tiny.render_chat(HELLO) == HELLO_PROMPT

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0
    check()
