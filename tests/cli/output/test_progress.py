from leadout.cli.output.progress import Bar


def test_a_log_gets_the_time_left_at_the_recent_pace(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    now = 0
    bar = Bar("reading the prompt", "tokens", clock=lambda: now)
    for now, done in (1, 100), (2, 200), (6, 300), (10, 400):  # noqa: B007 - the clock reads it
        bar.update(done, 2400)
    assert capsys.readouterr().err == "reading the prompt: 400 of 2,400 tokens, 1 min 20 s left\n"
