import hashlib

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import leadout
from leadout import Draft, LeadoutError
from leadout.cache.cached_tokens import hidden_states_of
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.speculation.drafters.protocol import DeclaredDrafter, Reads
from tests.support.rig import PROMPT
from tests.support.tiny_heads import WIDTH, write_head
from tests.support.tiny_models import write_llama

LAYERS = 8
IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_states_handed_to_a_drafter_follow_the_accepted_path(tiny_pairs, backend):
    folder, draft = tiny_pairs["llama"]
    target, loader = load_target(folder, LoadSettings(backend=backend, threads=1, cache="f32"))
    target.model.tap([1])
    drafts, handed = loader.load(draft), []

    class Watcher(DeclaredDrafter):
        reads = Reads(hidden_layers=[1])

        def propose(self, queries):
            text = queries[0].tokens[: len(queries[0].tokens) - queries[0].drafted]
            handed.append((text, queries[0]._target.hidden(text[:-1], 0)))
            # A wrong branch first, so that accepted tokens move in the cache.
            proposed = drafts.drafters[-1].propose(queries)
            return [
                Draft([0, *d.tokens], [0.9] + [0.3] * len(d.tokens), [-1] * (len(d.tokens) + 1))
                for d in proposed
            ]

    llm = leadout.LLM(target, loader.load(Watcher()), iter(range(10**9)).__next__)
    outs = [llm.generate(PROMPT + ending, max_tokens=24) for ending in ("", " and")]
    assert 0 < outs[0].stats.accepted < outs[0].stats.drafted
    assert outs[1].stats.cached_tokens
    for text, states in handed[::3]:
        np.testing.assert_allclose(states, hidden_states_of(target.model, text), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target_hidden_size": 96}, "a model 96 wide"),
        ({"num_hidden_layers": 2}, "num_hidden_layers = 2.*choose another draft"),
        ({IDS: [0, 1, LAYERS]}, "a list of the target's layers"),
        ({"more": {"fc_norm.0.weight": np.ones(4, np.float32)}}, "fc_norm.0.weight"),
        ({"more": {"d2t": np.full(150, 200)}}, "tokens that this model does not have"),
        ({"more": {"d2t": np.zeros(150, np.float32)}}, "not a list of integers"),
        ({"leadout_draft": {"format_version": 2}}, "format 2.*upgrade"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(deep, tmp_path, change, cause):
    write_head(tmp_path, **change)
    with pytest.raises(LeadoutError, match=cause):
        leadout.load(deep, tmp_path, threads=1)


def test_a_draft_of_format_1_opens_and_knows_its_target(tmp_path, caplog):
    target = write_llama(tmp_path / "target")
    weights = target / "model.safetensors"
    save_file(load_file(weights) | {"model.norm.weight": np.ones(WIDTH, np.float32)}, weights)
    signature = hashlib.sha256(b"\x00\x3c" * WIDTH).hexdigest()[:16]  # of ones, in float16
    record = {"format_version": 1, "target": "elsewhere", "signature": signature}
    write_head(tmp_path / "head", leadout_draft=record)
    for model in target, transformers.AutoModelForCausalLM.from_pretrained(target):
        assert "head" in leadout.load(model, tmp_path / "head").draft
    assert "was trained for" not in caplog.text


def test_a_head_is_no_target_and_drafts_for_no_encoder_decoder(tiny_pairs, tmp_path):
    write_head(tmp_path)
    with pytest.raises(LeadoutError, match="pass it as the draft"):
        leadout.load(tmp_path)
    with pytest.raises(LeadoutError, match="cannot take a head"):
        leadout.load(tiny_pairs["t5"][0], tmp_path)
