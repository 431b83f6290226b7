from functools import cache

import numpy as np
import pytest
import torch

import leadout
from leadout import LeadoutError, Span
from leadout.backends.torch import model as adapter
from leadout.backends.torch.model import TorchModel
from tests.support.rig import Rig, assert_mixed
from tests.support.torch_models import CONFIGS, GROUPED, build, disturbed, greedy, save

PROMPT = [40, 41, 42, 77, 40, 41, 43, 150, 9]
TREES = ("gpt_neox", "opt", "starcoder2", "gemma2")
built = cache(build)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @cache
    def pair(kind):
        models = built(kind), disturbed(built(kind))
        return [save(model, tmp_path_factory.mktemp(kind)) for model in models]

    return pair


def chain(cache, tokens, scored=1):
    return Span(cache, tokens, range(len(cache) - 1, len(cache) + len(tokens) - 1), scored)


@torch.no_grad()
def last_logits(module, tokens):
    return module(torch.tensor([tokens])).logits[0, -1].numpy()


@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "mamba"])
def test_greedy_tokens_are_transformers_own(folders, kind):
    """The windows are 5 wide, so that every rejection reaches back across an edge."""
    llm = leadout.load(*folders(kind), threads=1)
    out = llm.generate(PROMPT, max_tokens=30, draft_length=4)
    assert out.token_ids == greedy(built(kind), PROMPT, 30)
    assert len(set(out.token_ids)) > 3
    assert_mixed(out)
    assert llm.generate(PROMPT, max_tokens=30).token_ids == out.token_ids


def test_trees_of_drafts_cross_a_window(folders):
    rig = Rig(*folders("gemma2"))
    out = rig.generate(PROMPT, max_tokens=30)
    assert out.token_ids == greedy(built("gemma2"), PROMPT, 30)
    assert rig.target.branched
    assert_mixed(out)


def test_a_recurrent_model_decodes_plainly_with_a_note(folders, caplog):
    llm = leadout.load(*folders("mamba"), threads=1)
    assert "cannot roll back" in caplog.text
    assert llm.draft == "none"
    long = [*range(3, 160)]  # more than one chunk of a prompt
    first = greedy(built("mamba"), PROMPT, 8)
    for prompt in (PROMPT, [*PROMPT, *first, 5, 6], PROMPT[:5], long):
        out = llm.generate(prompt, max_tokens=8)
        assert (out.token_ids, out.stats.drafted) == (greedy(built("mamba"), prompt, 8), 0)
    with pytest.raises(LeadoutError, match="cannot draft"):
        leadout.load(folders("opt")[0], folders("mamba")[0], threads=1)


@pytest.mark.parametrize("kind", ["bloom", "bart", "mamba"])
def test_a_model_without_trees_answers_a_prompt_twice_and_refuses_beams(folders, kind):
    llm = leadout.load(folders(kind)[0], threads=1)
    assert len({llm.generate(PROMPT, max_tokens=1).token_ids[0] for _ in range(3)}) == 1
    with pytest.raises(LeadoutError, match="num_beams"):
        llm.generate(PROMPT, max_tokens=4, num_beams=2)


def test_forced_and_suppressed_tokens_hold_at_every_position(tmp_path):
    model = build("bart")
    free = greedy(model, PROMPT, 12)
    model.generation_config.update(forced_bos_token_id=55, suppress_tokens=free[2:5])
    llm = leadout.load(save(model, tmp_path), disturbed(model), threads=1)
    out = llm.generate(PROMPT, max_tokens=20, draft_length=3)
    assert out.token_ids == greedy(model, PROMPT, 20)
    assert (out.token_ids[0], out.token_ids[-1]) == (55, 2)
    assert not set(free[2:5]) & set(out.token_ids)
    assert_mixed(out)


@pytest.mark.parametrize("kind", TREES)
def test_sequences_and_branches_share_one_pass(kind):
    module = built(kind)
    model, passes = TorchModel(module), []
    first, second = model.new_cache(), model.new_cache()
    model.forward([chain(first, PROMPT, scored=0)])
    with module.register_forward_hook(lambda *_: passes.append(1)):
        tree = Span(first, [20, 21, 22, 23], [8, 8, 10, 11], 4)
        logits = model.forward([tree, chain(second, PROMPT[:7])])
    texts = [PROMPT + path for path in ([20], [21], [21, 22], [21, 22, 23])] + [PROMPT[:7]]
    assert len(passes) == 1
    np.testing.assert_allclose(logits, [last_logits(module, text) for text in texts], atol=1e-4)

    twin = first.fork()
    first.keep(9, [10, 11])
    twin.keep(9, [9])
    logits = model.forward([chain(first, [30]), chain(twin, [31])])
    texts = [*PROMPT, 21, 22, 30], [*PROMPT, 20, 31]
    np.testing.assert_allclose(logits, [last_logits(module, text) for text in texts], atol=1e-4)


@pytest.mark.parametrize("kind", ["gemma2", "bart", "mamba"])
def test_each_answer_of_a_batch_is_its_answer_alone(folders, kind, monkeypatch):
    monkeypatch.setattr(adapter, "PACKED_CELLS", 400)  # some passes are split
    prompts = [PROMPT, [7], [*range(10, 150)]]
    outs = leadout.load(*folders(kind), threads=1).generate_many(
        prompts, max_tokens=10, draft_length=3
    )
    assert [out.token_ids for out in outs] == [greedy(built(kind), p, 10) for p in prompts]


def test_a_model_that_ignores_positions_gets_no_trees():
    module = build("gpt_neox")
    module.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | {"position_ids": None}), with_kwargs=True
    )
    model = TorchModel(module)
    assert (model.rolls_back, model.trees) == (True, False)


def test_the_context_ends_where_rotary_frequencies_would_change():
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    module = build("phi3", **GROUPED, original_max_position_embeddings=64, rope_parameters=rope)
    assert TorchModel(module).context_length == 64
    with pytest.raises(LeadoutError, match="context is 65"):
        TorchModel(module, 65)
