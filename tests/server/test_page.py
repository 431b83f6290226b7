import json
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


def write(page, prompt="Tell me a story", tokens=40):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_role("button", name="Write").click()


def finished(page):
    expect(page.get_by_role("button", name="Write")).to_be_enabled()
    return "".join(page.locator("#answer :not(.rejected)").all_text_contents())


def with_fields(page, **fields):
    """Adds fields that the page has no control for to its requests."""
    page.route(
        "**/v1/**completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def test_drafts_are_marked_and_the_switch_changes_no_text(page, served):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(served.url)
    expect(page.locator("#model")).to_have_text("tiny")
    with_fields(page, draft_length=3)
    write(page)
    text = finished(page)
    lines = {
        page.locator(f"#answer .{kind}").first.evaluate(
            "e => getComputedStyle(e).textDecoration.replace(/ ?rgb.*/, '')"
        )
        for kind in ("accepted", "rejected", "corrected")
    }
    assert len(lines - {"none"}) == 3  # told apart without colour
    expect(page.locator("#figures")).to_contain_text("tokens/s")
    expect(page.locator("#figures")).to_contain_text("drafts accepted")
    page.get_by_label("Show drafts").uncheck()
    expect(page.locator("#answer .rejected").first).to_be_hidden()

    page.get_by_role("switch", name="Speculate").uncheck()
    write(page)
    assert finished(page) == text
    assert page.locator("#answer :not(.plain)").count() == 0
    messages = [{"role": "user", "content": "Tell me a story"}]
    reply = served.client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, max_tokens=40
    )
    assert reply.choices[0].message.content == text
    assert all(url.startswith(served.url) for url in fetched)


def test_markup_from_the_model_stays_text(page, served):
    page.goto(served.url)
    with_fields(page, grammar=f"start: {json.dumps(MARKUP)}", speculate=True)
    page.get_by_label("Raw text").check()
    write(page, tokens=200)
    assert finished(page) == MARKUP
    assert page.locator("#answer :not(span), #answer span *").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_whole_tag_in_one_piece_or_in_an_error_stays_text(page, served):
    trace = [{"kind": kind, "text": MARKUP} for kind in ("rejected", "corrected")]
    events = [{"model": MARKUP, "choices": [{"trace": trace}]}, {"error": {"message": MARKUP}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/completions", lambda route: route.fulfill(body=body))
    page.goto(served.url)
    expect(page.locator("#model")).to_have_text("tiny")
    write(page)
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
    page.goto(served.url)
    with_fields(page, min_tokens=200_000)
    write(page, tokens=200_000)
    expect(page.locator("#answer span").first).to_be_attached()
    assert served.metric("leadout_running_answers") == 1
    page.get_by_role("button", name="Stop").click()
    assert finished(page)
    expect(page.locator("#figures")).to_have_text("Stopped.")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("API key")).to_be_hidden()
    served.wait_for("leadout_running_answers", 0)


def test_the_key_is_asked_for_and_errors_are_shown(page, launch, tiny_llama):
    server = launch(model=tiny_llama, key="secret")
    page.goto(server.url)
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("needs its API key")
    page.get_by_label("API key").fill("wrong")
    write(page)
    expect(alert).to_contain_text("refused this API key")
    page.get_by_label("API key").fill("secret")
    write(page)
    assert finished(page)
    expect(alert).to_be_hidden()
    write(page, "X" * 600)
    expect(alert).to_contain_text("context")
    server.process.kill()
    server.process.wait()
    write(page)
    expect(alert).to_contain_text("cannot be reached")
