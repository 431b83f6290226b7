"""On the emulated GPU, each kind of head drafts with the CPU's bits."""

import numpy as np
import pytest

from tests.support.rig import assert_mixed
from tests.support.tiny_heads import KINDS
from tests.support.watched_heads import LONG_PROMPT, Watch

IN_CI = "MTP", "assistant", "DFlash2"


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in IN_CI else pytest.mark.slow) for k in KINDS]
)
def test_a_head_gives_the_cpus_drafts(headed, kind, emulated_gpu):
    seen = []
    for device in "cpu", "cuda":
        watch, launches = Watch(*headed[kind], device=device), emulated_gpu.launches
        out = watch.same(LONG_PROMPT[:30], max_tokens=10, draft_length=3)
        assert_mixed(out)
        assert (emulated_gpu.launches > launches) == (device == "cuda")
        seen.append(np.concatenate([out.token_ids, *(each.logits for each in watch.head.seen)]))
    np.testing.assert_array_equal(*seen)
