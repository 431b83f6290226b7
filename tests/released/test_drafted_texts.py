"""Under `rejection` and `block` with a fixed length, the drafts decide a seed's text. These digests
were recorded with the release 7ecf9db, and never change."""

import hashlib

import pytest

import leadout
from tests.released.golden_models import PROMPT, frozen_seed
from tests.support.tiny_models import write_llama

CASES = [
    {"rule": "rejection", "draft_length": 4, "top_k": 3},
    {"rule": "block", "draft_length": 9, "top_k": 2, "prediction": "the rain in the north"},
    {"rule": "rejection", "draft_length": 3, "regex": "[a-c ]{30,50}"},
]
RECORDED = {"model": "9a7eecebbabe4c68", "lookup": "cb718011b846eb26"}


def digest(folder, kind):
    target = write_llama(folder / "target", seed=frozen_seed())
    draft = write_llama(folder / "draft", seed=frozen_seed(), noise=0.1)
    llm = leadout.load(target, draft if kind == "model" else kind, threads=1)
    outs = [llm.generate(PROMPT, max_tokens=60, temperature=0.9, seed=7, **case) for case in CASES]
    assert 0 < sum(out.stats.accepted for out in outs) < sum(out.stats.drafted for out in outs)
    return hashlib.sha256(repr([out.token_ids for out in outs]).encode()).hexdigest()[:16]


@pytest.mark.parametrize("kind", RECORDED)
def test_a_seed_gives_the_released_text(tmp_path, kind):
    assert digest(tmp_path, kind) == RECORDED[kind]
