import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
MARKUP = '<img src=x onerror="window.hacked=1"></div><script>window.hacked=1</script><b>&amp;'
PATIENCE = 120_000  # milliseconds; only a failing test waits this long

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    # Playwright's own flags stop most background traffic. No name resolves for the rest.
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    """Fails the test on a script's error, or on anything that the policy had to block."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


def visit(page, server, tokens=40):
    page.goto(server.url)
    page.get_by_text("System prompt and settings").click()
    page.get_by_label("Most tokens").fill(str(tokens))


def write(page, message="Tell me a story", button="Send"):
    page.get_by_label("Message", exact=True).fill(message)
    page.get_by_role("button", name=button).click()


def finished(page):
    """The text of the last answer."""
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return "".join(page.locator(".answer").last.locator(":not(.rejected)").all_text_contents())


def recording(page):
    """Gives the list that the bodies of the page's requests go into."""
    bodies = []
    page.on("request", lambda sent: sent.method == "POST" and bodies.append(sent.post_data_json))
    return bodies


def stream_of(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def piece(text, **fields):
    trace = [{"kind": "plain", "text": text}]
    return {"choices": [{"delta": {"content": text}, "trace": trace, **fields}]}


def with_fields(page, **fields):
    """Adds fields that the page has no control for to its requests."""
    page.route(
        "**/v1/**completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_drafts_are_marked_and_the_switch_changes_no_text(page, served):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    visit(page, served)
    expect(page.locator("#model")).to_have_text("tiny")
    with_fields(page, draft_length=3)
    write(page)
    text = finished(page)
    lines = {
        page.locator(f".answer .{kind}").first.evaluate(
            "e => getComputedStyle(e).textDecoration.replace(/ ?rgb.*/, '')"
        )
        for kind in ("accepted", "rejected", "corrected")
    }
    assert len(lines - {"none"}) == 3  # told apart without colour
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    expect(page.locator(".figures")).to_contain_text("drafts accepted")
    page.get_by_label("Show drafts").uncheck()
    expect(page.locator(".answer .rejected").first).to_be_hidden()

    page.get_by_role("switch", name="Speculate").uncheck()
    page.get_by_role("button", name="New chat").click()
    write(page)
    assert finished(page) == text
    assert page.locator(".answer :not(.plain)").count() == 0
    messages = [{"role": "user", "content": "Tell me a story"}]
    reply = served.client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, max_tokens=40
    )
    assert reply.choices[0].message.content == text
    assert all(url.startswith(served.url) for url in fetched)


def test_markup_from_the_model_stays_text(page, served):
    visit(page, served)
    with_fields(page, grammar=f"start: {json.dumps(MARKUP)}", speculate=True)
    page.get_by_label("Raw text").check()
    page.get_by_label("Most tokens").fill("200")
    write(page)
    assert finished(page) == MARKUP
    assert page.locator(".answer :not(span), .answer span *").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_whole_tag_in_one_piece_or_in_an_error_stays_text(page, served):
    trace = [{"kind": kind, "text": MARKUP} for kind in ("rejected", "corrected")]
    body = stream_of({"choices": [{"trace": trace}]}, {"error": {"message": MARKUP}})
    page.route("**/completions", lambda route: route.fulfill(body=body))
    visit(page, served)
    expect(page.locator("#model")).to_have_text("tiny")
    write(page, MARKUP)
    assert finished(page) == MARKUP
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    assert page.locator("img, b, main script").count() == 0


def test_the_policy_stops_an_injected_script(browser, served):
    with browser.new_context() as context:
        page = context.new_page()
        policy = page.goto(served.url).headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        page.evaluate("""() => {
            const script = document.createElement("script");
            script.append("window.hacked = 1");
            document.body.append(script);
        }""")
        assert page.evaluate("window.hacked") is None


def test_stop_keeps_the_text_so_far_and_frees_the_slot(page, served):
    visit(page, served)
    with_fields(page, min_tokens=200_000)
    page.get_by_label("Most tokens").fill("200000")
    write(page)
    expect(page.locator(".answer span").first).to_be_attached()
    assert served.metric("leadout_running_answers") == 1
    page.get_by_role("button", name="Stop").click()
    assert finished(page)
    expect(page.locator(".figures")).to_have_text("Stopped.")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("API key")).to_be_hidden()
    served.wait_for("leadout_running_answers", 0)


def test_follow_ups_carry_the_conversation_and_a_new_chat_does_not(page, served):
    visit(page, served, tokens=8)
    bodies = recording(page)
    page.get_by_label("System prompt").fill("Be brief.")
    write(page, "one")
    first = finished(page)
    write(page, "two")
    finished(page)
    page.get_by_role("button", name="New chat").click()
    write(page, "three")
    finished(page)
    said = [[message["content"] for message in body["messages"]] for body in bodies]
    assert said[1:] == [["Be brief.", "one", first, "two"], ["Be brief.", "three"]]
    assert page.locator(".answer").count() == 1


def test_a_comparison_runs_one_request_twice_from_a_cold_cache(page, served):
    visit(page, served)
    page.get_by_label("Temperature").fill("0.8")
    with_fields(page, draft_length=3)
    replies = []
    page.on("response", lambda reply: reply.request.method == "POST" and replies.append(reply))
    write(page, "7 " * 200, button="Compare speed")
    verdict = page.locator(".verdict")
    expect(verdict).to_contain_text("The texts are identical.")
    on, off = (json.loads(re.search(r'"stats":({.*?})', reply.text())[1]) for reply in replies)
    assert on["cached_tokens"] == off["cached_tokens"] == 0
    assert on["drafted"] > off["drafted"] == 0
    assert on["seed"] == off["seed"]
    rates = ((each["completion_tokens"] - 1) / each["decode_seconds"] for each in (on, off))
    expect(verdict).to_contain_text(
        "{:.1f} tokens/s with speculation and {:.1f} with".format(*rates)
    )


def test_a_comparison_says_where_the_texts_differ(page, served):
    stats = {"completion_tokens": 3, "target_calls": 2, "decode_seconds": 1, "prefill_seconds": 1}

    def answer(route):
        text = "a😀b" if route.request.post_data_json["speculate"] else "a😎"
        route.fulfill(body=stream_of(piece(text, stats=stats)) + "data: [DONE]\n\n")

    page.route("**/completions", answer)
    visit(page, served)
    write(page, button="Compare speed")
    expect(page.locator(".verdict")).to_contain_text('DIFFER after 1 characters: "😀b" with')


def test_a_failure_keeps_the_partial_answer_until_a_retry_replaces_it(page, served):
    visit(page, served)
    bodies = recording(page)
    page.route(
        "**/completions", lambda route: route.fulfill(body=stream_of(piece("Once"))), times=1
    )
    write(page)
    expect(page.get_by_role("alert")).to_contain_text("connection ended")
    assert finished(page) == "Once"
    page.route("**/completions", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    assert finished(page) == "Once"
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".figures")).to_contain_text(["tokens/s"])
    assert page.locator(".answer").count() == 1
    assert bodies[0] == bodies[2]
    expect(page.get_by_role("alert")).to_be_hidden()


def test_it_works_from_the_keyboard_at_a_phones_width(page, served):
    page.set_viewport_size({"width": 320, "height": 560})
    page.goto(served.url)
    bodies = recording(page)
    with_fields(page, max_tokens=30)
    page.keyboard.type("x" * 80)
    for key in "Shift+Enter", "y", "Enter":
        page.keyboard.press(key)
    assert finished(page)
    page.keyboard.type("two")
    for key in "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.locator(".verdict").last).to_be_in_viewport()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    assert bodies[0]["messages"][0]["content"] == "x" * 80 + "\ny"
    for box in "html", "main":
        assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")


def test_the_key_is_judged_as_it_is_typed_and_errors_are_shown(page, launch, tiny_llama):
    visit(page, launch(model=tiny_llama, key="secret"))
    status = page.locator("#keyStatus")
    expect(status).to_contain_text("needs its API key")
    page.get_by_label("API key").fill("wrong")
    expect(status).to_contain_text("refused this API key")
    page.get_by_label("API key").fill("secret")
    expect(status).to_contain_text("accepted")
    write(page, "X" * 600)
    expect(page.get_by_role("alert")).to_contain_text("context")
    write(page)  # without the message that failed
    assert finished(page)
