import json
from collections import Counter

import pytest

from leadout import LeadoutError
from leadout.bench.prompts import SPEC_BENCH_CHAT, SPEC_BENCH_OTHERS, choose_prompts


def prompt_file(folder, counts):
    rows = [
        {"question_id": f"{name}-{n}", "category": name, "turns": ["First.", "Second."]}
        for name, count in counts.items()
        for n in range(count)
    ]
    (path := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def test_spec_bench_is_six_tasks_with_every_chat_category_sampled(tmp_path):
    counts = dict.fromkeys(SPEC_BENCH_CHAT, 10) | dict.fromkeys(SPEC_BENCH_OTHERS, 80)
    chosen = choose_prompts(prompt_file(tmp_path, counts), limit=60)
    tasks = Counter(prompt.category for prompt in chosen)
    assert tasks == dict.fromkeys(["chat", *SPEC_BENCH_OTHERS], 10)
    assert {p.id.split("-")[0] for p in chosen if p.category == "chat"} == SPEC_BENCH_CHAT
    assert len({prompt.id for prompt in chosen}) == 60
    assert len({prompt.category for prompt in chosen[:6]}) == 6  # a run cut short is balanced
    assert {prompt.text for prompt in chosen} == {"First."}


def test_a_users_own_categories_stay_apart_and_a_small_one_leaves_its_share(tmp_path):
    chosen = choose_prompts(prompt_file(tmp_path, {"math": 1, "coding": 9}), limit=5)
    assert Counter(prompt.category for prompt in chosen) == {"math": 1, "coding": 4}


def test_bad_rows_are_left_out_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": ""}\n')
    assert [prompt.text for prompt in choose_prompts(path)] == ["Hi"]
    assert "1 of 2 rows; line 2" in caplog.text


@pytest.mark.parametrize("options", [{"limit": 0}, {"column": "question"}])
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(LeadoutError, match=f"--{next(iter(options))}"):
        choose_prompts(None, **options)
