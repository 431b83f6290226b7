"""Tiny models on a clock that only their passes move, so that the planner always does the same."""

import weakref
from dataclasses import replace

from leadout import LLM, Draft
from leadout.engine.llm_engine import LLMEngine
from leadout.loading.load import load_target
from leadout.settings import BatchLimits, LoadSettings, Settings

PROMPT = "the rain in the north, the rain in the south"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class TimedModel:
    def __init__(self, model, clock, seconds):
        self._model, self._clock, self._seconds = model, clock, seconds
        self.vocab_size, self.context_length = model.vocab_size, model.context_length
        self.cache_bytes_per_token = model.cache_bytes_per_token
        self.caches = weakref.WeakSet()
        self.branched = 0  # spans that were trees
        self.widest = 0  # the most spans in a pass
        self.longest = 0  # the most slots in a cache
        self.failure = None  # raised once, after the next pass has changed the caches

    def new_cache(self, source):
        self.caches.add(cache := self._model.new_cache(source))
        return cache

    def forward(self, spans):
        self._clock.now += self._seconds * (1 + 0.01 * sum(len(span.tokens) for span in spans))
        self.caches.update(span.cache for span in spans)  # forks too
        self.widest = max(self.widest, len(spans))
        self.branched += sum(len(set(span.parents)) < len(span.parents) for span in spans)
        logits = self._model.forward(spans)
        self.longest = max(self.longest, *(len(span.cache) for span in spans))
        if self.failure:
            failure, self.failure = self.failure, None
            raise failure
        return logits


class Driver(LLMEngine):
    """An engine that a test steps by hand."""

    def submit(self, prompt=PROMPT, choice=0, **settings):
        sequence = self.inputs.for_text(prompt, Settings(**{"seed": 1} | settings), choice)
        self.add(sequence, lambda update: self._updates.append(update))
        return sequence

    def advance(self):
        """One step's outcomes, by sequence."""
        self._updates = []
        self.step()
        return {update.sequence: update.outcome for update in self._updates}

    def drain(self):
        """The errors, by sequence."""
        errors = {}
        while self.busy:
            errors |= {s: out for s, out in self.advance().items() if isinstance(out, Exception)}
        return errors


class Rig(LLM):
    """`draft` is a model's folder, or anything else that `leadout.load` takes."""

    def __init__(self, folder, draft=None, **settings):
        clock, settings = Clock(), LoadSettings(threads=1, **settings)
        target, drafts = load_target(folder, settings)
        self.target = TimedModel(target.model, clock, 1.0)
        if hasattr(draft, "is_dir"):
            draft = self.drafter = TimedModel(load_target(draft, settings)[0].model, clock, 0.02)
        super().__init__(replace(target, model=self.target), drafts.load(draft), clock)

    def engine(self, reuse=None, **limits):
        return Driver(self._target, self._drafts, BatchLimits(**limits), self.target._clock, reuse)

    def same(self, prompt=PROMPT, **settings):
        """The speculative answer, once it is checked against plain decoding from a cold cache."""
        settings.setdefault("seed", 0)
        out = self.generate(prompt, **settings)
        self.clear_cache()
        plain = self.generate(prompt, speculate=False, **settings)
        assert outcome(out) == outcome(plain)
        assert plain.stats.drafted == 0
        assert out.stats.target_calls <= plain.stats.target_calls
        return out


class Scripted:
    """A drafter made of a function from a query to a draft."""

    def __init__(self, function):
        self._function = function

    def propose(self, queries):
        return [self._function(query) for query in queries]


def reciting(answer):
    """A drafter that knows the answer."""
    return Scripted(lambda query: Draft(answer[len(query.tokens) - query.prompt_length :]))


def forcing(tokens, prompt_length):
    """A logits processor that dictates the answer."""

    def processor(so_far, logits):
        logits[tokens[min(len(so_far) - prompt_length, len(tokens) - 1)]] += 1000
        return logits

    return processor


def outcome(out):
    return out.token_ids, out.text, out.finish_reason, out.logprobs


def assert_mixed(*outs):
    """An engine that never speculates is exact too."""
    assert 0 < sum(out.stats.accepted for out in outs) < sum(out.stats.drafted for out in outs)
