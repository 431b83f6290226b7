from tests.support.rig import PROMPT, Rig, forcing


def test_a_predictions_drafts_are_counted_apart(tiny_llama):
    rig = Rig(tiny_llama)
    right, wrong = rig.encode("A,B;C.D!E?F-G"), "A,B;C.7!E?F-G"
    dictate = forcing(right, len(rig.encode(PROMPT)))
    settings = {"max_tokens": len(right), "logits_processors": [dictate], "draft_length": 3}
    stats = rig.generate(PROMPT, prediction=wrong, **settings).stats
    assert stats.prediction_accepted == stats.accepted > 0
    assert stats.prediction_rejected == stats.drafted - stats.accepted > 0
    stats = Rig(tiny_llama, tiny_llama).generate(PROMPT, **settings).stats
    assert stats.accepted > stats.prediction_accepted == stats.prediction_rejected == 0
