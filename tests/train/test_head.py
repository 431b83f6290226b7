import numpy as np
import torch

from leadout import Draft, Query
from leadout.backends.native.eagle3 import usual_layers
from leadout.cache.cached_tokens import hidden_states_of
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.train.examples import Examples
from leadout.train.head import STEPS, HeadStudent
from leadout.train.teacher import Teacher
from leadout.train.workshop import write_tensors


def test_later_steps_in_training_are_what_the_drafter_computes(tiny_llama, tmp_path):
    target, loader = load_target(tiny_llama, LoadSettings(draft_weights="stored"))
    teacher, examples = Teacher(target, target.model.tap(usual_layers(2))), Examples(tmp_path / "e")
    texts = [list(range(10, 19)), list(range(40, 52))]
    examples[0], examples[1] = map(teacher.score, texts)
    student = HeadStudent(target, examples, torch.device("cpu"))
    steps = student.guess([examples[0], examples[1]], training=True)
    write_tensors(tmp_path / "model.safetensors", student.tensors())
    student.describe(tmp_path, {})
    drafter, text, seen = loader.load(tmp_path).drafters[-1], texts[1], []
    states = hidden_states_of(target.model, text)

    def guess(logits):
        seen.append(logits[np.isfinite(logits)])
        return Draft()

    def hidden(tokens, start):
        return states[start : len(tokens)]

    assert len(steps) == STEPS
    for drafted, guesses in enumerate(steps):  # the last row of each guesses the last token
        drafter.propose([Query(text[:-1], drafted, 1, 1, (), {}, guess, hidden)])
        np.testing.assert_allclose(guesses.logits[-1].detach(), seen[-1], atol=0.05)
        assert guesses.top_logprobs[-1].equal(examples[1].top_logprobs[-1])
