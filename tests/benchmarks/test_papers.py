import json
from dataclasses import replace

import pytest

from benchmarks.papers import data, results
from benchmarks.papers.experiments import CNN
from benchmarks.papers.prompt_keeper import PromptKeeper
from leadout import LLM, LeadoutError
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.tiny_models import write_llama, write_t5


@pytest.mark.parametrize(("write", "length"), [(write_llama, 5), (write_llama, 160), (write_t5, 9)])
def test_sharing_the_prompt_changes_no_token(tmp_path, write, length):
    target, loader = load_target(write(tmp_path / "target"), LoadSettings(threads=1))
    drafts = loader.load(write(tmp_path / "draft", noise=0.05))
    prompt, start = list(range(10, 10 + length)), target.rules.decoder_start
    keeper = PromptKeeper(target.model)
    keeper.read(*(((), prompt) if start is None else (prompt, [start])))

    for seed in range(3):
        settings = {"min_tokens": 20, "max_tokens": 20, "temperature": 1, "seed": seed}
        alone = LLM(target, drafts).generate(prompt, speculate=False, **settings)
        kept = LLM(replace(target, model=keeper), drafts)
        assert kept.generate(prompt, draft_length=3, **settings).token_ids == alone.token_ids


def test_tables_hold_nothing_of_the_prompts_in_use(tmp_path):
    rows = [{"prompt": f"article{i} " * 100, "reference": f"summary{i}"} for i in range(6)]
    (tmp_path / CNN.file).write_text("\n".join(map(json.dumps, [*rows, rows[0]])))

    split = data.split(tmp_path, CNN, 2)

    assert (split.evaluated, split.pilot) == (rows[:2], rows[2:4])
    assert split.table_texts == [text for row in rows[4:] for text in row.values()]
    with pytest.raises(LeadoutError, match="lower --scale"):
        data.split(tmp_path, CNN, 6)


def test_speedup_compares_time_per_token():
    runs = {"plain": {"tokens": 10, "seconds": 4.0}, "fast": {"tokens": 30, "seconds": 6.0}}

    assert results.speedup([{"runs": runs}] * 2, "fast").value == pytest.approx(2)
