import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from leadout.text import Tokenizer
from tests.support.reply_shapes import CHAT, HELLO, TEXT, events, refusal, whole
from tests.support.serving import PATIENCE
from tests.support.tiny_models import write_llama

RUNNING, QUEUED = "leadout_running_answers", "leadout_queue_length"
CANCELLED = 'leadout_answers_total{end="cancelled"}'
ENDLESS = {"prompt": "a", "max_tokens": 200_000, "min_tokens": 200_000, "seed": 0}
SHORT = {"prompt": "the rain in the north", "max_tokens": 20, "seed": 5}


def post_unread(server, body, path=TEXT):
    """A client that sends its request and reads nothing. Closing it disconnects."""
    client, data = socket.socket(), json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return client


def short_answer(server):
    return whole(server.http.post(TEXT, json=SHORT))["choices"][0]["text"]


def test_seeded_answers_under_load_equal_the_same_requests_alone(served):
    rng, requests = random.Random(0), []
    for seed in range(24):
        words = rng.choices(["the", "rain", "in", "north", "south"], k=rng.choice([2, 30, 120]))
        own = rng.choice([{}, {"top_p": 0.8}, {"frequency_penalty": 1}, {"stop": "e"}, {"n": 2}])
        extra = rng.choice([{}, {"draft_length": 2}, {"draft_length": 5}, {"regex": "[a-z ]+"}])
        requests.append(
            {"messages": [{"role": "user", "content": " ".join(words)}], "seed": seed}
            | {"temperature": rng.choice([0, 0.7, 1]), "max_tokens": rng.randint(1, 50), **own}
            | {"model": "tiny", "logprobs": True, "extra_body": extra | {"stats": True}}
        )

    def answers(request, **extra):
        request = request | {"extra_body": request["extra_body"] | extra}
        return served.client.chat.completions.create(**request).choices

    with post_unread(served, ENDLESS), ThreadPoolExecutor(24) as pool:
        served.wait_for(RUNNING, 1)  # so no answer has a pass to itself
        crowded = [choice for choices in pool.map(answers, requests) for choice in choices]
    served.wait_for(RUNNING, 0)
    alone = [choice for request in requests for choice in answers(request, speculate=False)]
    assert [(c.message, c.finish_reason, c.logprobs) for c in crowded] == [
        (c.message, c.finish_reason, c.logprobs) for c in alone
    ]
    accepted, drafted = (sum(c.stats[name] for c in crowded) for name in ("accepted", "drafted"))
    assert 0 < accepted < drafted


def test_a_seed_with_n_of_four_gives_four_texts_that_repeat(served):
    request = {"model": "tiny", "messages": HELLO, "seed": 11, "max_tokens": 20}
    first, second, single = (
        [c.message.content for c in served.client.chat.completions.create(**request, n=n).choices]
        for n in (4, 4, 1)
    )
    assert len(set(first)) == 4
    assert (second, single) == (first, first[:1])


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_its_slots(served, stream):
    expected, cancelled = short_answer(served), served.metric(CANCELLED)
    with post_unread(served, ENDLESS | {"prompt": SHORT["prompt"], "n": 2, "stream": stream}):
        served.wait_for(RUNNING, 2)
    served.wait_for(CANCELLED, cancelled + 2)
    served.wait_for(RUNNING, 0)
    assert short_answer(served) == expected


@pytest.mark.parametrize("stream", [True, False])
def test_a_long_prefill_holds_nobody_up_and_ends_with_its_client(served, stream):
    expected, begun = short_answer(served), served.metric("leadout_first_token_seconds_count")
    with post_unread(served, {"prompt": [7, 8] * 120_000, "stream": stream}):
        served.wait_for(RUNNING, 1)
        assert short_answer(served) == expected
    served.wait_for(RUNNING, 0)
    assert served.metric("leadout_first_token_seconds_count") == begun + 1


def test_a_client_that_stops_reading_is_paused_and_others_go_on(served):
    expected, written = short_answer(served), "leadout_completion_tokens_total"
    body = ENDLESS | {"stream": True, "logprobs": 20, "speculate": False}
    with post_unread(served, body) as client:
        served.wait_for("leadout_stalled_streams", 1)
        assert short_answer(served) == expected
        before = served.metric(written)
        assert short_answer(served) == expected
        assert served.metric(written) == before + 20
        while served.metric(written) == before + 20:  # reading sets it going again
            assert client.recv(2**16)
        served.wait_for("leadout_stalled_streams", 1)
    served.wait_for("leadout_stalled_streams", 0)
    served.wait_for(RUNNING, 0)


def test_a_request_that_fails_midway_leaves_its_neighbours_alone(launch, tmp_path):
    # The regex comes to a digit that this model's config forbids.
    seven = Tokenizer.from_folder(write_llama(tmp_path)).encode("7")
    folder = write_llama(tmp_path, max_position_embeddings=2**18, suppress_tokens=seven)
    served, doomed = launch(model=folder), {"prompt": "a", "regex": "1237"}
    expected = short_answer(served)
    with post_unread(served, ENDLESS):
        served.wait_for(RUNNING, 1)
        assert "no token can be chosen" in refusal(served.http.post(TEXT, json=doomed)).message
        *written, last = events(served.http.post(TEXT, json=doomed | {"stream": True}))
        assert written
        assert "no token can be chosen" in last["error"]["message"]
        assert short_answer(served) == expected
        served.wait_for(RUNNING, 1)
    served.wait_for(RUNNING, 0)


def test_a_full_queue_gets_a_429_until_a_place_comes_free(launch):
    server = launch("--max-batch", 1, "--max-queue", 1)
    assert "limit of 2" in refusal(server.http.post(TEXT, json=SHORT | {"n": 3})).message
    with post_unread(server, ENDLESS):
        server.wait_for(RUNNING, 1)
        with post_unread(server, ENDLESS):
            server.wait_for(QUEUED, 1)
            with pytest.raises(openai.RateLimitError) as raised:
                server.client.chat.completions.create(model="tiny", messages=HELLO)
            assert raised.value.response.headers["Retry-After"] == "1"
        server.wait_for(QUEUED, 0)
    server.wait_for(RUNNING, 0)
    assert whole(server.http.post(TEXT, json=SHORT | {"n": 2}))["usage"]["completion_tokens"] == 40


def test_sigterm_lets_a_stream_finish(launch):
    server = launch("--drain-seconds", PATIENCE)
    # Far more than the buffers hold, so it cannot end before it is read.
    body = {"messages": HELLO, "stream": True, "max_tokens": 400, "min_tokens": 400}
    with post_unread(server, body | {"logprobs": True, "top_logprobs": 20}, CHAT) as client:
        server.wait_for("leadout_stalled_streams", 1)
        server.process.send_signal(signal.SIGTERM)
        server.logged("stopping")
        received = b"".join(iter(lambda: client.recv(2**16), b""))
    assert b'"finish_reason":"length"' in received
    assert b"data: [DONE]" in received
    assert server.process.wait(PATIENCE) == 0
    assert " 200 " in server.logged(CHAT)[0]


def test_an_answer_that_outlasts_the_drain_is_told_so(launch):
    server = launch("--drain-seconds", 0)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(server.http.post, TEXT, json=ENDLESS)
        server.wait_for(RUNNING, 1)
        server.process.send_signal(signal.SIGINT)
        assert "shutting down" in refusal(pending.result(), 503).message
    assert server.process.wait(PATIENCE) == 0
    server.reader.join(PATIENCE)
    assert "Traceback" not in "".join(server.log)
