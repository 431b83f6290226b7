from leadout.bench.costs import pass_costs
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.tiny_recent_models import write_qwen3_5


def test_a_timed_pass_does_not_replay_a_recurrent_models_context(tmp_path, monkeypatch):
    model = load_target(write_qwen3_5(tmp_path), LoadSettings(threads=1))[0].model
    forward, replayed = model.forward, []

    def watched(spans):
        if spans[0].scored:
            replayed.append(len(spans[0].cache.recurrent.inputs))
        return forward(spans)

    monkeypatch.setattr(model, "forward", watched)
    assert pass_costs(model, [4], context=170).keys() == {1, 4}
    assert set(replayed) == {0}
