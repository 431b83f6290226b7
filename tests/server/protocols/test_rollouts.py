"""What evaluations and reinforcement learning need: token ids, exact scores, and repeats."""

import pytest

import leadout
from leadout.checkpoints import open_checkpoint
from leadout.server.exchange import as_json
from tests.support.dictated import Dictated, tool
from tests.support.reply_shapes import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    TEXT,
    chunks,
    events,
    refusal,
    whole,
)
from tests.support.tool_families import QWEN

END = 2
# The end token is likely enough to come, and none of this may reach the reported scores.
ROLLOUT = {"seed": 1, "temperature": 1.3, "top_k": 200, "repetition_penalty": 1.2}
ROLLOUT |= {"min_tokens": 30, "logit_bias": {END: 9}, "draft_length": 3, "return_token_ids": True}
UNIQUE = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}


def scored(served, prompt, answer):
    """The answer's log-probabilities, as both fields of Completions give them."""
    body = {"prompt": prompt + answer, "max_tokens": 0}
    choice = whole(served.http.post(TEXT, json=body | {"prompt_logprobs": 0}))["choices"][0]
    entries = choice["prompt_logprobs"][len(prompt) :]
    scores = [entry[str(token)]["logprob"] for token, entry in zip(answer, entries, strict=True)]
    echoed = served.http.post(TEXT, json=body | {"echo": True, "logprobs": 0}).json()["choices"][0]
    assert echoed["logprobs"]["token_logprobs"][len(prompt) :] == scores
    return scores


def test_a_chats_logprobs_equal_those_of_scoring_its_tokens(served):
    body = ROLLOUT | {"messages": HELLO, "logprobs": True, "n": 2, "stats": True}
    reply = whole(served.http.post(CHAT, json=body))
    streamed = chunks(served.http.post(CHAT, json=body | {"stream": True}))
    prompts = [chunk["prompt_token_ids"] for chunk in streamed if "prompt_token_ids" in chunk]
    assert prompts == [reply["prompt_token_ids"]] == [streamed[0]["prompt_token_ids"]]
    for choice in reply["choices"]:
        tokens, entries = choice["token_ids"], choice["logprobs"]["content"]
        assert (tokens[-1], choice["finish_reason"]) == (END, "stop")
        assert 0 < choice["stats"]["accepted"] < choice["stats"]["drafted"]
        assert [entry["logprob"] for entry in entries] == scored(served, prompts[0], tokens)
        parts = [c for chunk in streamed for c in chunk["choices"] if c["index"] == choice["index"]]
        assert [token for part in parts for token in part["token_ids"]] == tokens
        assert [entry for part in parts for entry in part["logprobs"]["content"]] == entries


@pytest.mark.parametrize("fields", [{}, {"regex": "[a-z]{30} the end", "min_tokens": 0}], ids=str)
def test_a_completions_logprobs_equal_those_of_scoring_its_tokens(served, fields):
    body = ROLLOUT | {"prompt": ["the rain", "in the north"], "logprobs": 0, "max_tokens": 99}
    for choice in whole(served.http.post(TEXT, json=body | fields))["choices"]:
        expected = scored(served, choice["prompt_token_ids"], choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == expected


def test_prompt_logprobs_have_vllms_form(served, long_llama):
    body = {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 2, "return_token_ids": True}
    reply = whole(served.http.post(CHAT, json=body))
    prompt, (first, *entries) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    llm = leadout.load(long_llama, None, threads=1)
    expected = llm.generate(prompt, max_tokens=0, prompt_logprobs=300).prompt_logprobs
    assert first is None
    for entry, every in zip(entries, expected, strict=True):
        assert {token: (found["rank"], found["logprob"]) for token, found in entry.items()} == {
            str(token): (rank, logprob)
            for rank, (token, logprob) in enumerate(every.top, 1)
            if rank <= 2 or token == every.token_id
        }
    streamed = events(served.http.post(CHAT, json=body | {"stream": True}))
    assert streamed[0]["prompt_logprobs"] == reply["prompt_logprobs"]


def test_its_seed_and_choice_repeat_one_answer_of_several(served):
    body = {"messages": HELLO, "max_tokens": 12, "stats": True}
    choices = whole(served.http.post(CHAT, json=body | {"n": 4}))["choices"]
    assert len({choice["message"]["content"] for choice in choices}) == 4
    for choice in choices:
        reported = {name: choice["stats"][name] for name in ("seed", "choice")}
        (again,) = whole(served.http.post(CHAT, json=body | reported))["choices"]
        assert again["message"] == choice["message"]


def test_replies_name_the_model_by_its_digest(served, long_llama):
    digest = open_checkpoint(long_llama).digest
    fingerprint = f"leadout-{leadout.__version__}-native-{digest[:16]}-cache-f16"
    body = {"prompt": "a", "max_tokens": 1}
    for reply in (
        whole(served.http.post(TEXT, json=body)),
        chunks(served.http.post(TEXT, json=body | {"stream": True}))[0],
        served.http.get("/v1/models/tiny").json(),
    ):
        assert (reply["model_digest"], reply["system_fingerprint"]) == (digest, fingerprint)


def test_a_default_that_changes_the_text_changes_the_fingerprint(tmp_path, dictated):
    other = Dictated(QWEN.write_model(tmp_path), QWEN.template, thinking=False)
    ours, theirs = (model.http.get("/v1/models/tiny").json() for model in (dictated, other))
    assert ours["model_digest"] == theirs["model_digest"]
    assert ours["system_fingerprint"] != theirs["system_fingerprint"]


@pytest.mark.parametrize("thinks", [True, False])
def test_an_answer_that_breaks_its_schema_is_an_error(dictated, thinks):
    body = {"messages": HELLO, "json_schema": UNIQUE, "think": thinks, "max_tokens": 99}
    thought = "<think>Hm.</think>" * thinks
    dictated.answer = thought + "[1, 2]"
    assert (
        whole(dictated.http.post(CHAT, json=body))["choices"][0]["message"]["content"] == "[1, 2]"
    )
    dictated.answer = thought + "[1, 1]"
    error = refusal(dictated.http.post(CHAT, json=body), 422)
    assert (error.code, "uniqueItems" in error.message) == ("schema_violation", True)
    *_, last = events(dictated.http.post(CHAT, json=body | {"stream": True}))
    assert "uniqueItems" in last["error"]["message"]
    cut = whole(dictated.http.post(CHAT, json=body | {"stop": "]"}))
    assert cut["choices"][0]["message"]["content"] == "[1, 1"


def test_only_a_strict_tools_arguments_are_checked(dictated):
    def call(strict):
        parameters = {"type": "object", "properties": {"ids": UNIQUE}, "required": ["ids"]}
        body = {"messages": HELLO, "tools": [tool("f", parameters, strict=strict)]}
        return dictated.http.post(CHAT, json=body | {"tool_choice": "required", "max_tokens": 99})

    dictated.answer = '<tool_call>\n{"name": "f", "arguments": {"ids": [1, 1]}}\n</tool_call>'
    assert whole(call(strict=False))["choices"][0]["finish_reason"] == "tool_calls"
    assert "strict tool f, the answer breaks its schema's uniqueItems" in call(strict=True).text


def test_a_rollout_is_the_same_through_responses_and_messages(served):
    fields = ROLLOUT | {"prompt_logprobs": 1}
    chat = whole(served.http.post(CHAT, json=fields | {"messages": HELLO}))
    response = served.http.post(RESPONSES, json=fields | {"input": HELLO, "top_logprobs": 1}).json()
    message = served.http.post(
        MESSAGES, json=fields | {"messages": HELLO, "max_tokens": 999}
    ).json()
    tokens = chat["choices"][0]["token_ids"]
    for reply in response, message:
        assert reply["token_ids"] == tokens
        for name in "prompt_token_ids", "prompt_logprobs", "model_digest", "system_fingerprint":
            assert reply[name] == chat[name]
    scores = [entry["logprob"] for entry in response["output"][0]["content"][0]["logprobs"]]
    assert scores == scored(served, chat["prompt_token_ids"], tokens)


def test_every_protocol_gives_a_receipt_that_verifies(served, long_llama):
    llm = leadout.load(long_llama, None, threads=1)
    bodies = {CHAT: {"messages": HELLO, "n": 2}, TEXT: {"prompt": "a", "choice": 3}}
    bodies |= {RESPONSES: {"input": HELLO}, MESSAGES: {"messages": HELLO}}
    for path, body in bodies.items():
        body |= {"max_tokens": 8, "seed": 4}
        assert "receipt" not in served.http.post(path, json=body).text
        reply = served.http.post(path, json=body | {"receipt": True}).json()
        assert leadout.verify(reply, llm), path
        stream = served.http.post(path, json=body | {"receipt": True, "stream": True}).text
        for answer in reply.get("choices", [reply]):
            assert stream.count(as_json(answer["receipt"])) == 1
            answer["receipt"]["seed"] += 1
        assert not leadout.verify(reply, llm), path
