"""Runs a head in the real engine, and records every row of logits that it drafts from."""

from dataclasses import dataclass, replace

import numpy as np

from leadout import LLM
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.speculation.drafters.protocol import DeclaredDrafter, Drafts, by_sequence, split_drafts
from tests.support.rig import Clock

# Longer than a chunk of prefill, and than several windows.
LONG_PROMPT = np.random.default_rng(1).integers(3, 299, 170).tolist()


@dataclass(frozen=True)
class Seen:
    text: list[int]  # committed
    path: tuple[int, ...]
    logits: np.ndarray


class Watched(DeclaredDrafter):
    """A random head is never right. So once its logits are recorded, the target's own token is
    made its first choice, or at some places its second or its last."""

    def __init__(self, drafter, clock):
        self._drafter, self._clock = drafter, clock
        self.reads, self.block, self.missing = drafter.reads, drafter.block, drafter.missing
        self.seen, self.answers, self.prefills = [], [], 0
        self.widest = 0  # the most sequences in a call

    def prefill(self, query):
        self.prefills += 1
        self._drafter.prefill(query)

    def propose(self, queries):
        self._clock.now += 0.02
        self.widest = max(self.widest, len(by_sequence(queries)))
        return self._drafter.propose([self._watching(query) for query in queries])

    def _watching(self, query):
        def guess_after(path, sparse):
            text, drafts = split_drafts(query)
            tokens, logits = [*query.tokens, *path], np.array(sparse)
            self.seen.append(Seen([*text], drafts + path, logits.copy()))
            for answer in self.answers:
                if answer[: len(tokens)] == tokens and len(tokens) % 7 and answer != tokens:
                    logits[logits.argmax()] += 12 * (len(tokens) % 5 == 0)
                    logits[answer[len(tokens)]] = logits.max() + (12 if len(tokens) % 5 else -0.3)
            return query._guess_after(path, logits)

        return replace(query, guess=lambda row: guess_after((), row), _guess_after=guess_after)


class Watch(LLM):
    def __init__(self, model, draft="auto", **settings):
        settings = {"threads": 1, "cache": "f32", "draft_weights": "stored"} | settings
        target, loader = load_target(model, LoadSettings(**settings))
        self.loaded, self.clock, forward = loader.load(draft), Clock(), target.model.forward
        self.branched = 0  # spans that were trees

        def timed(spans):
            self.clock.now += 1 + 0.01 * sum(len(span.tokens) for span in spans)
            self.branched += sum(len({*span.parents}) < len(span.parents) for span in spans)
            return forward(spans)

        target.model.forward, self.head = timed, Watched(self.loaded.drafters[-1], self.clock)
        self._plain = LLM(target, loader.load(None))
        super().__init__(target, Drafts([self.head], "watched"), self.clock)

    def teach(self, prompt, **settings):
        """The plain answer, which the head then mostly knows."""
        answer = self._plain.generate(prompt, **settings).token_ids
        self.head.answers.append([*prompt, *answer])
        return answer

    def same(self, prompt, **settings):
        settings = {"seed": 0, "max_tokens": 16} | settings
        expected, out = self.teach(prompt, **settings), self.generate(prompt, **settings)
        assert out.token_ids == expected
        return out


def assert_follows(reference, watch, depth=3, tolerance=0.005):
    """`reference(text, path)` gives the logits that the head should. They are compared at every
    depth of chains and trees, after accepted and rejected drafts, and after a reused prefix."""
    head, depths = watch.head, set()
    for prompt, length in (LONG_PROMPT, depth), ([*LONG_PROMPT[:165], 7, 8, 9], None):
        head.seen.clear()
        out = watch.same(prompt, draft_length=length, min_tokens=16)
        assert 0 < out.stats.accepted < out.stats.drafted
        for seen in head.seen[:depth] + head.seen[depth :: max(len(head.seen) // 5, 1)]:
            expected = reference(seen.text, seen.path)
            assert (np.isfinite(seen.logits) == np.isfinite(expected)).all()
            # A head keeps its keys and values as halves, so its error grows with its logits.
            spread = expected[np.isfinite(expected)].std()
            np.testing.assert_allclose(seen.logits, expected, atol=tolerance * spread)
            depths.add(len(seen.path))
    assert out.stats.cached_tokens > 150
    assert head.prefills <= 1  # the head's own cache was reused too
    assert depths >= {*range(depth)}


def assert_same_drafts(first, second, tolerance=2e-3):
    """Two forms of one head."""
    for watch in first, second:
        watch.same(LONG_PROMPT[:50], draft_length=3, min_tokens=16)
    assert len(first.head.seen) > 10
    for one, other in zip(first.head.seen, second.head.seen, strict=True):
        assert (one.text, one.path) == (other.text, other.path)
        np.testing.assert_allclose(one.logits, other.logits, atol=tolerance)
