from functools import cache

import pytest
import torch
import transformers

import leadout
from leadout import LeadoutError
from leadout.integrations import generate_loop
from tests.support.rig import assert_mixed
from tests.support.torch_models import GROUPED, build, disturbed

PROMPTS = [40, 41, 42, 77, 40, 41, 43], [90, 91, 92], [7, 8, 9, 10, 11]


@cache
def pair(kind):
    return (model := build(kind)), disturbed(model)


def padded(prompts, left=True):
    rows = [torch.tensor(prompt) for prompt in prompts]
    side = "left" if left else "right"
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def both(kind, prompts=PROMPTS[:1], fresh=dict, **options):
    """generate's output and ours. `fresh` makes the options that keep state."""
    model, draft = pair(kind)
    inputs = padded(prompts, left=kind != "bart") | {"max_new_tokens": 16} | options
    ours = {"custom_generate": leadout.custom_generate, "assistant_model": draft, "draft_length": 3}
    outputs = []
    for extra in ({}, ours):
        torch.manual_seed(3)
        outputs.append((model.generate(**inputs, **extra, **fresh()), torch.get_rng_state()))
    assert outputs[0][1].equal(outputs[1][1])
    return outputs[0][0], outputs[1][0]


@pytest.fixture
def rows(monkeypatch):
    made = []

    class Recorded(generate_loop.Row):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(generate_loop, "Row", Recorded)
    return made


@pytest.mark.parametrize("kind", ["gemma2", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9},
    ],
)
def test_a_padded_batch_gets_generates_own_tokens(rows, kind, options):
    theirs, ours = both(kind, PROMPTS, **options)
    assert ours.equal(theirs)
    assert_mixed(*rows)
    assert sum(row.stats.target_calls for row in rows) < 0.8 * 15 * len(rows)


def test_a_recurrent_model_is_generated_plainly(caplog):
    model, inputs = build("mamba"), padded(PROMPTS[:2]) | {"max_new_tokens": 6}
    ours = model.generate(**inputs, custom_generate=leadout.custom_generate)
    assert ours.equal(model.generate(**inputs))
    assert "cannot roll back" in caplog.text


@pytest.mark.parametrize("kind", ["gpt_neox", "bart"])
def test_rows_end_apart_and_scores_are_returned(kind):
    end = int(both(kind, PROMPTS)[0][1, -12])
    assert torch.equal(*both(kind, PROMPTS, eos_token_id=end))
    asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    theirs, ours = both(kind, PROMPTS, eos_token_id=end, suppress_tokens=[5], **asked)
    assert type(ours) is type(theirs)
    assert ours.sequences.equal(theirs.sequences)
    assert ours.sequences[1, -1] == 0
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)


class Witness:
    """A processor with state, a stopping criterion and a streamer, which logs all that it sees."""

    def __init__(self):
        self.log = []

    def process(self, ids, scores):
        self.log.append(("process", ids.tolist()))
        return scores.roll(1, -1) if len(self.log) % 4 == 0 else scores

    def stop(self, ids, scores):
        self.log.append(("stop", ids.tolist()))
        return torch.tensor([ids.shape[1] == 20])

    def put(self, tokens):
        self.log.append(("put", tokens.tolist()))

    def end(self):
        self.log.append("end")


def test_processors_criteria_and_the_streamer_see_what_generate_shows_them(rows):
    witnesses = []

    def fresh():
        witnesses.append(witness := Witness())
        return {
            "logits_processor": transformers.LogitsProcessorList([witness.process]),
            "stopping_criteria": transformers.StoppingCriteriaList([witness.stop]),
            "streamer": witness,
        }

    theirs, ours = both("gpt_neox", fresh=fresh)
    assert ours.equal(theirs)
    assert ours.shape == (1, 20)
    assert witnesses[1].log == witnesses[0].log
    assert_mixed(*rows)


@pytest.mark.parametrize("kind", ["opt", "bart"])
def test_several_samples_are_drawn_without_an_assistant(kind):
    model, inputs = pair(kind)[0], padded(PROMPTS[:2], left=kind != "bart")
    inputs |= {"max_new_tokens": 12, "do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(0)
    ours = model.generate(**inputs, custom_generate=leadout.custom_generate)
    torch.manual_seed(0)
    assert ours.equal(model.generate(**inputs))


REFUSED = {
    "num_beams": lambda: {"num_beams": 2},
    "output_hidden_states": lambda: {"output_hidden_states": True, "return_dict_in_generate": True},
    "synced_gpus": lambda: {"synced_gpus": True},
    "cache|past_key_values": lambda: {"past_key_values": transformers.DynamicCache()},
    "pad on the left": lambda: padded(PROMPTS, left=False),
    "position_ids": lambda: {"position_ids": torch.arange(5, 12)[None]},
    "inputs_embeds": lambda: {"inputs_embeds": torch.zeros(1, 7, 32)},
    "draft_length": lambda: {"draft_length": -1},
    "assistant_model": lambda: {"assistant_model": pair("bart")[0]},
    "another tokenizer": lambda: {"assistant_model": build("olmo", **GROUPED, vocab_size=2000)},
}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name_and_ends_the_stream(cause):
    streamer, options = Witness(), padded(PROMPTS[:1]) | REFUSED[cause]()
    with pytest.raises(LeadoutError, match=cause):
        pair("gpt_neox")[0].generate(
            **options, max_new_tokens=4, streamer=streamer, custom_generate=leadout.custom_generate
        )
    assert streamer.log[-1] == "end"


def test_stop_strings_are_refused_with_the_criterion_that_works(tiny_llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    inputs = padded(PROMPTS[:1]) | {"max_new_tokens": 40, "do_sample": False}
    letters = tokenizer.convert_tokens_to_ids([*"ABCDEFGH"])
    inputs["sequence_bias"] = [[[letter], 100.0] for letter in letters]
    whole = model.generate(**inputs)[0]
    stop = tokenizer.decode(whole[15:17])
    stops = {"stop_strings": [stop], "tokenizer": tokenizer}
    expected = model.generate(**inputs, **stops)
    assert expected.shape[1] < len(whole)
    ours = inputs | {"custom_generate": leadout.custom_generate}
    with pytest.raises(LeadoutError) as refusal:
        model.generate(**ours, **stops)
    assert f"[transformers.StopStringCriteria(tokenizer, {[stop]})]" in str(refusal.value)
    criteria = [transformers.StopStringCriteria(tokenizer, [stop])]
    assert model.generate(**ours, stopping_criteria=criteria).equal(expected)
