import anthropic
import openai
import pytest

from tests.support.reply_shapes import HELLO, TEXT, refusal

REQUEST = {"prompt": "a", "max_tokens": 1}


def test_it_listens_on_loopback_unless_told_otherwise(served):
    assert served.url.startswith("http://127.0.0.1:")


def test_without_a_key_it_answers_only_to_its_own_names(served):
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:8000"):
        assert served.http.get("/v1/models", headers={"Host": host}).status_code == 200
    for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[::1"):
        error = refusal(served.http.get("/v1/models", headers={"Host": host}), 403)
        assert "--allow-host" in error.message


def test_only_its_own_page_may_call_it(served):
    assert served.http.post(TEXT, json=REQUEST, headers={"Origin": served.url}).status_code == 200
    for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
        response = served.http.post(TEXT, json=REQUEST, headers={"Origin": origin})
        assert "--allow-origin" in refusal(response, 403).message
        assert "access-control-allow-origin" not in response.headers


def test_the_operator_can_allow_a_name(launch):
    server = launch("--allow-host", "Models.example")
    assert server.http.get("/health", headers={"Host": "models.example:80"}).status_code == 200
    refusal(server.http.get("/health", headers={"Host": "other.example"}), 403)


def test_a_key_guards_all_but_the_page_and_health(launch):
    site = "http://localhost:3000"
    server = launch("--allow-origin", site, key="sesame")
    assert len(server.client.models.list().data) == 1
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="sesam").models.list()
    allowed = server.http.post(TEXT, json=REQUEST, headers={"Origin": site, "Host": "any.example"})
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, site)

    del server.http.headers["Authorization"]
    for given in (b"", b"Bearer", b"sesame", b"Basic sesame", b"Bearer sesame2", b"Bearer \xe9"):
        response = server.http.post(TEXT, json=REQUEST, headers={"Authorization": given})
        assert refusal(response, 401).code == "invalid_api_key"
    for path in "/metrics", "/tokenizer_info":
        refusal(server.http.get(path), 401)
    for path in "/v1/responses", "/v1/responses/input_tokens", "/tokenize", "/detokenize":
        refusal(server.http.post(path, json={}), 401)
    for method in "GET", "DELETE":
        refusal(server.http.request(method, "/v1/responses/resp_1"), 401)
    assert server.anthropic.messages.count_tokens(model="a", messages=HELLO).input_tokens > 0
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.with_options(api_key="sesam").messages.create(
            model="a", messages=HELLO, max_tokens=1
        )
    assert [server.http.get(path).status_code for path in ("/", "/health")] == [200, 200]
    asking = {"Origin": site, "Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization"
    assert server.http.options(TEXT, headers=asking).status_code == 200
