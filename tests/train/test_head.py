from types import SimpleNamespace

import numpy as np
import torch

from leadout import Draft, Query
from leadout.backends.native.heads.eagle3 import usual_layers
from leadout.cache.cached_tokens import hidden_states_of
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.train.dataset import Dataset
from leadout.train.head import STEPS, HeadStudent
from leadout.train.run_folder import write_tensors
from leadout.train.teacher import Teacher


def test_later_steps_in_training_are_what_the_drafter_computes(tiny_llama, tmp_path):
    target, loader = load_target(tiny_llama, LoadSettings(draft_weights="stored"))
    teacher, dataset = Teacher(target, target.model.tap(usual_layers(2))), Dataset(tmp_path / "e")
    texts = [list(range(10, 19)), list(range(40, 52))]
    dataset[0], dataset[1] = map(teacher.score, texts)
    student = HeadStudent(target, dataset, torch.device("cpu"))
    steps = student.predict([dataset[0], dataset[1]], training=True)
    write_tensors(tmp_path / "model.safetensors", student.tensors())
    student.write_config(tmp_path, {})
    drafter, text, seen = loader.load(tmp_path).drafters[-1], texts[1], []
    states = hidden_states_of(target.model, text)

    def guess(logits):
        logits = np.asarray(logits)
        seen.append(logits[np.isfinite(logits)])
        return Draft()

    def hidden(tokens, start):
        return states[start : len(tokens)]

    assert len(steps) == STEPS
    for drafted, predictions in enumerate(steps):  # the last row of each guesses the last token
        drafter.propose(
            [Query(text[:-1], drafted, 1, 1, (), {}, guess, SimpleNamespace(hidden=hidden))]
        )
        np.testing.assert_allclose(predictions.logits[-1].detach(), seen[-1], atol=0.05)
        assert predictions.top_logprobs[-1].equal(dataset[1].top_logprobs[-1])
