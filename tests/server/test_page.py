import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from leadout.bench.page import render_page
from leadout.cli import main
from leadout.text import Tokenizer

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
MARKUP = '<img src=x onerror="window.hacked=1"></div><script>window.hacked=1</script><b>&amp;'
CODE = "def f(a_b):\n    if a_b < 1:\n\n\treturn '<b>'"
CODING = f"Try **this**:\n\n```python\n{CODE}\n```\n\nDone."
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
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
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
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    page.get_by_role("button", name="Copy answer").last.click()
    return clipboard(page)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def selected(page, selector):
    """What Ctrl-C copies from a selection of this element."""
    page.locator(selector).first.evaluate("node => getSelection().selectAllChildren(node)")
    page.keyboard.press("Control+C")
    return clipboard(page)


def is_question(request):
    return request.url.endswith("completions")


def recording(page):
    """Gives the list that the bodies of the page's requests go into."""
    bodies = []
    page.on("request", lambda sent: is_question(sent) and bodies.append(sent.post_data_json))
    return bodies


def stream_of(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def piece(text, kind="plain", rejected=None, **fields):
    trace = [{"kind": "rejected", "text": rejected}] * bool(rejected)
    trace.append({"kind": kind, "text": text})
    return {"choices": [{"delta": {"content": text}, "trace": trace, **fields}]}


def answering(page, *events):
    body = stream_of(*events) + "data: [DONE]\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=body))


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
    assert page.locator(".answer :is(.accepted, .rejected, .corrected)").count() == 0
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
    assert page.locator(".answer").text_content() == MARKUP
    assert page.evaluate("window.hacked") is None


def test_a_whole_tag_in_one_piece_or_in_an_error_stays_text(page, served):
    body = stream_of(piece(MARKUP, "corrected", MARKUP), {"error": {"message": MARKUP}})
    page.route("**/completions", lambda route: route.fulfill(body=body))
    visit(page, served)
    expect(page.locator("#model")).to_have_text("tiny")
    write(page, MARKUP)
    finished(page)
    assert page.locator(".answer > p:not(.verbatim)").text_content() == MARKUP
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
    bodies = recording(page)
    page.get_by_label("Message", exact=True).fill("Tell me a story")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".answer span").first).to_be_attached()
    assert served.metric("leadout_running_answers") == 1
    page.get_by_label("Message", exact=True).fill("not yet")
    page.get_by_role("button", name="Stop").dblclick()
    assert finished(page)
    assert len(bodies) == 1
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
    page.on("response", lambda reply: is_question(reply) and replies.append(reply))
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


def test_a_comparison_says_where_the_texts_differ_and_fits_a_laptops_screen(page, served):
    stats = {"completion_tokens": 3, "target_calls": 2, "decode_seconds": 1, "prefill_seconds": 1}

    def answer(route):
        text = "a😀b" + "\n\nmore" * 60 if route.request.post_data_json["speculate"] else "a😎"
        route.fulfill(body=stream_of(piece(text, stats=stats)) + "data: [DONE]\n\n")

    page.route("**/completions", answer)
    page.set_viewport_size({"width": 1280, "height": 800})
    visit(page, served)
    write(page, button="Compare speed")
    expect(page.locator(".verdict")).to_contain_text('DIFFER after 1 characters: "😀b')
    expect(page.locator(".answer p")).to_have_count(62)
    for part in ".verdict", ".title >> nth=1", ".figures >> nth=0":
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)


def test_a_failure_keeps_the_partial_answer_until_a_retry_replaces_it(page, served):
    visit(page, served)
    bodies = recording(page)
    page.route(
        "**/completions", lambda route: route.fulfill(body=stream_of(piece("Once"))), times=1
    )
    write(page)
    expect(page.get_by_role("alert")).to_contain_text("connection")
    assert finished(page) == "Once"
    page.route("**/completions", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("reachable again")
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
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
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
    page.get_by_role("button", name="Edit").click()
    expect(page.get_by_label("Message", exact=True)).to_have_value("X" * 600)
    write(page)
    assert finished(page)
    assert page.locator(".turn").count() == 1
    page.reload()
    expect(page.locator(".answer .verbatim")).to_be_visible()  # rendering needs the key too
    assert "secret" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_label("API key").fill("secret")
    expect(page.locator(".answer .verbatim")).to_have_count(0)


def test_code_reads_and_copies_cleanly_with_drafts_shown_or_not(page, served):
    answering(
        page, *(piece(text, "corrected", "WRONG\n") for text in re.findall("(?s).{1,3}", CODING))
    )
    visit(page, served)
    write(page)
    assert finished(page) == CODING
    expect(page.locator(".answer strong")).to_have_text("this")
    check_copying(page)
    page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine
    page.get_by_role("button", name="Copy answer").click()
    page.get_by_label("Message", exact=True).press("Control+V")
    expect(page.get_by_label("Message", exact=True)).to_have_value(CODING)


def check_copying(page):
    widths = set()
    for is_shown in True, False:
        page.get_by_label("Show drafts").set_checked(is_shown)
        assert page.locator("pre .rejected").first.is_visible() == is_shown
        assert selected(page, ".code").strip("\n") == CODE
        assert selected(page, ".answer p").strip() == "Try this:"
        page.get_by_role("button", name="Copy code").first.click()
        assert clipboard(page) == CODE
        widths.add(round(page.locator("pre code").first.bounding_box()["width"]))
    assert len(widths) == 1


def test_the_reports_code_copies_cleanly_too(page, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("leadout.kernels.bandwidth.PROBE_BYTES", 1)
    (tmp_path / "prompts.txt").write_text("Write code")
    flags = ["--model", tiny_llama, "--threads", 1, "--max-tokens", 2, "--draft", "lookup"]
    flags += ["--prompts", tmp_path / "prompts.txt", "--json", tmp_path / "report.json"]
    assert main(["bench", *map(str, flags)]) == 0
    report, tokenizer = (
        json.loads((tmp_path / "report.json").read_text()),
        Tokenizer.from_folder(tiny_llama),
    )
    chunks = [[token] for token in tokenizer.encode(CODING)]
    report["prompts"][0]["speculative"][0] |= {
        "text": CODING,
        "chunks": chunks,
        "accepted": [0] * len(chunks),
        "rejected_ids": [tokenizer.encode("WRONG\n")] * len(chunks),
    }
    (path := tmp_path / "report.html").write_text(render_page(report, tokenizer), "utf-8")
    page.goto(path.as_uri())
    check_copying(page)


def test_a_thought_stays_out_of_the_markdown_and_the_copy(page, served):
    thought = piece("<think>```")
    thought["choices"][0]["delta"] = {"reasoning_content": "```"}
    last = piece("</think>\n**Yes**")
    last["choices"][0]["delta"] = {"content": "**Yes**"}
    answering(page, thought, last)
    visit(page, served)
    write(page)
    assert finished(page) == "**Yes**"
    assert page.locator(".answer").text_content() == "Yes"
    assert page.locator(".thought").text_content() == "<think>```</think>\n"


def test_a_reload_and_new_chat_lose_nothing(page, served):
    answering(page, piece("**One**", "corrected", "Two"))
    visit(page, served, tokens=7)
    bodies = recording(page)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_role("switch", name="Speculate").uncheck()
    write(page, "first")
    finished(page)
    before = page.locator("#turns").inner_html()
    page.get_by_label("Message", exact=True).fill("unsent")
    page.get_by_role("button", name="New chat").dblclick()
    page.reload()
    assert page.locator(".turn").count() == 0
    page.get_by_role("button", name="Undo").click()
    page.reload()
    expect(page.locator(".answer strong")).to_be_visible()
    assert page.locator(".answer").inner_html() in before
    page.get_by_role("button", name="Send").click()
    finished(page)
    said = [message["content"] for message in bodies[1]["messages"]]
    assert said == ["Be brief.", "first", "**One**", "unsent"]
    assert (bodies[1]["max_tokens"], bodies[1]["speculate"]) == (7, False)


def test_a_restarted_server_replaces_the_name_the_error_and_the_sampling(page, served):
    visit(page, served)
    expect(page.locator("#model")).to_have_text("tiny")
    bodies = recording(page)
    page.route("**/v1/**", lambda route: route.abort())
    write(page)
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    expect(page.locator("#model")).to_be_empty()
    page.unroute("**/v1/**")
    card = {"id": "other", "default_sampling": {"temperature": 0.6}}
    page.route("**/models", lambda route: route.fulfill(json={"data": [card]}))
    expect(page.locator("#model")).to_have_text("other")
    assert "cannot be reached" not in page.locator("body").inner_text()
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.6")
    page.get_by_role("button", name="Retry").click()
    finished(page)
    assert [body.get("temperature") for body in bodies] == [0, None]


@pytest.mark.parametrize(
    ("pieces", "status"), [([["script", "x"]], 400), ([["plain", "x" * 200_001]], 413), ([], 200)]
)
def test_the_renderer_checks_its_input(served, pieces, status):
    assert served.http.post("/page/markdown", json={"pieces": pieces}).status_code == status
