import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.models.llama import modeling_llama as llama

import leadout
from leadout import Draft, LeadoutError, Query
from leadout.backends.torch.static_model import StaticModel
from leadout.cache.cached_tokens import hidden_states_of
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.speculation.drafters.protocol import DeclaredDrafter, Reads
from tests.engine.rig import PROMPT
from tests.gpu_stand_in import Recorder
from tests.tiny_heads import LAYER, WIDTH, write_head
from tests.tiny_models import write_llama

LAYERS = 8
IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@torch.no_grad()
def expected_logits(folder, tensors, text, path, reads, norm_first):
    """The paper's head from transformers' blocks, with everything computed again for each guess."""
    target = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights = {name: torch.from_numpy(value) for name, value in tensors.items()}
    config = transformers.LlamaConfig(**LAYER, attn_implementation="eager")
    attention, mlp = llama.LlamaAttention(config, 0), llama.LlamaMLP(config)
    for prefix, block in ("self_attn", attention), ("mlp", mlp):
        for name, weight in block.named_parameters():
            weight.data = weights[f"midlayer.{prefix}.{name}"]

    def normed(name, x):
        return torch.nn.functional.rms_norm(x, [WIDTH], weights[f"{name}.weight"], 1e-5)

    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    hidden = torch.cat([states[layer] for layer in reads], -1) @ weights["fc.weight"].T
    table = weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
    for depth in range(len(path) + 1):
        embedded, count = table[[*text[1:], *path[:depth]]][None], hidden.shape[1]
        own = normed("midlayer.hidden_norm", hidden)
        both = torch.cat([normed("midlayer.input_layernorm", embedded), own], -1)
        turns = llama.LlamaRotaryEmbedding(config)(both, torch.arange(count)[None])
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        x = (own if norm_first else hidden) + attention(both, turns, mask)[0]
        x = x + mlp(normed("midlayer.post_attention_layernorm", x))
        hidden = torch.cat([hidden, x[:, -1:]], 1)
    return (normed("norm", x[0, -1]) @ weights["lm_head.weight"].T).numpy()


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("config", "reads"),
    [
        ({}, [2, 4, 5]),
        ({"speculators": True, IDS: [6, 0, 3]}, [6, 0, 3]),
        ({"eagle_config": {IDS: [0, 2, 6]}}, [1, 3, 7]),
    ],
)
def test_a_trees_logits_are_those_of_the_published_design(deep, tmp_path, backend, config, reads):
    tensors = write_head(tmp_path, **config)
    settings = LoadSettings(backend=backend, threads=1, cache="f32", draft_weights="stored")
    target, loader = load_target(deep, settings)
    drafter, state = loader.load(tmp_path).drafters[-1], {}
    whole = np.random.default_rng(1).integers(3, 300, 170).tolist()
    # Longer than a chunk; then grown by what was guessed; then cut back and changed.
    for text in whole, [*whole, 5, 6], [*whole[:40], 9]:
        states, paths, seen = hidden_states_of(target.model, text), [(), (5, 6, 7), (8,)], []

        def guess(logits, seen=seen):
            seen.append(logits)
            return Draft()

        def hidden(tokens, start, states=states):
            return states[start : len(tokens)]

        drafter.propose(
            [
                Query([*text, *p], len(p), 1, 1, (), state, guess, SimpleNamespace(hidden=hidden))
                for p in paths
            ]
        )
        for path, logits in zip(paths, seen, strict=True):
            expected = expected_logits(deep, tensors, text, path, reads, "speculators" in config)
            assert np.isneginf(logits[::2]).all()
            np.testing.assert_allclose(logits[1::2], expected, atol=0.01)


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


def test_a_static_model_gives_way_to_one_that_a_head_can_read(deep, tmp_path):
    write_head(tmp_path)
    target, loader = load_target(deep, LoadSettings(backend="torch", threads=1))
    expected = leadout.LLM(target, loader.load(None)).generate(PROMPT, max_tokens=12)
    target.model = StaticModel(target.model, Recorder())
    out = leadout.LLM(target, loader.load(tmp_path)).generate(PROMPT, max_tokens=12, draft_length=2)
    assert out.token_ids == expected.token_ids
    assert out.stats.drafted >= 12


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target_hidden_size": 96}, "a model 96 wide"),
        ({"num_hidden_layers": 2}, "not one layer"),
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


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_model_with_its_own_multi_token_head_loads_with_a_note(tmp_path, caplog, backend):
    weights = write_llama(tmp_path) / "model.safetensors"
    expected = leadout.load(tmp_path, backend=backend).generate(PROMPT, max_tokens=4).token_ids
    assert "multi-token" not in caplog.text
    save_file(load_file(weights) | {"mtp.fc.weight": np.ones((4, 4), np.float32)}, weights)
    llm = leadout.load(tmp_path, backend=backend)
    assert llm.generate(PROMPT, max_tokens=4).token_ids == expected
    assert "multi-token head, which goes unused" in caplog.text
