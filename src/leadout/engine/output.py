"""A sequence's answer: its stop conditions, text, log-probabilities and statistics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leadout.constraints.validation import check_answer
from leadout.engine.receipt import receipt_for
from leadout.engine.results import Chunk, Completion, FinishReason, Stats
from leadout.kernels import Floats
from leadout.logits import TokenLogprob, token_logprob
from leadout.sampling.sampler import Sampler, log_probabilities
from leadout.speculation.tree import Tree
from leadout.speculation.verifiers import Verdict
from leadout.text import TextStream


class Output:
    def __init__(
        self,
        sampler: Sampler,
        seed: int,
        text: TextStream,
        prompt_tokens: int,
        choice: int = 0,
        request: dict[str, Any] | None = None,
    ) -> None:
        """`request` is the start of a receipt, if one is wanted."""
        self._sampler, self._seed, self.text = sampler, seed, text
        self._choice, self._request = choice, request
        self.stats = Stats(prompt_tokens)
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.started = False  # whether the prefill is over, which gives the first token
        self.prediction_drafter: int | None = None  # its drafts are also counted separately
        self.unsent: Chunk | None = None  # what the current step added
        self.prompt_logprobs: list[TokenLogprob] = []
        self.prompt_ranks: list[int] = []  # of each prompt token among the likeliest, from 1
        self._logprobs: list[TokenLogprob] = []

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's log-probabilities are wanted, and some are still missing."""
        wanted = self._sampler.settings.prompt_logprobs is not None
        return wanted and len(self.prompt_logprobs) < self._sampler.prompt_length - 1

    def add_prompt_logits(self, prompt: Sequence[int], end: int, rows: Sequence[Floats]) -> None:
        """`rows` are the logits after each token of a prefill chunk, which ends at `end`."""
        alternatives = self._sampler.settings.prompt_logprobs or 0
        start = end - len(rows)
        del self.prompt_logprobs[start:], self.prompt_ranks[start:]  # a preempted prefill restarts
        for token, logits in zip(prompt[start + 1 : end + 1], rows, strict=True):
            logprobs = log_probabilities(logits)
            self.prompt_logprobs.append(token_logprob(token, logprobs, alternatives))
            own = logprobs[token]  # a tie goes to the lower id
            self.prompt_ranks.append(
                1 + int((logprobs > own).sum() + (logprobs[:token] == own).sum())
            )

    def add(self, tree: Tree, verdict: Verdict) -> Verdict:
        """Returns the part of the verdict that comes before any stop condition."""
        pieces: list[str] = []
        if self._sampler.settings.max_tokens == 0:
            self.finish_reason = "length"
        while len(pieces) < len(verdict.tokens) and not self.finish_reason:
            pieces.append(self._add_token(verdict.tokens[len(pieces)]))
        if len(pieces) < len(verdict.tokens):
            verdict = _shortened(verdict, len(pieces))
        self._logprobs += verdict.logprobs or ()
        self.stats.drafted += tree.drafted
        self.stats.accepted += verdict.accepted + verdict.accepted_levels
        if self.prediction_drafter is not None:
            self._count_predicted(tree, verdict, self.prediction_drafter)
        self.unsent = Chunk(
            "".join(pieces),
            verdict.tokens,
            verdict.logprobs,
            tree.drafted,
            verdict.accepted,
            verdict.rejected,
        )
        return verdict

    def end_step(self, seconds: float) -> Chunk | None:
        """Count a step's time, and hand over what it added."""
        chunk, self.unsent = self.unsent, None
        if self.started:
            self.stats.target_calls += chunk is not None
            self.stats.decode_seconds += seconds
        else:
            self.stats.prefill_seconds += seconds
        self.started |= chunk is not None
        return chunk

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        settings = self._sampler.settings
        answer = Completion(
            text=self.text.text,
            token_ids=self.token_ids,
            logprobs=None if settings.logprobs is None else self._logprobs,
            finish_reason=self.finish_reason,
            seed=self._seed,
            lossy=settings.lossy,
            stats=self.stats,
            prompt_logprobs=None if settings.prompt_logprobs is None else self.prompt_logprobs,
            choice=self._choice,
        )
        if self._request is None:
            return answer
        return replace(answer, receipt=receipt_for(self._request, answer))

    def _add_token(self, token: int) -> str:
        """Checks the stop conditions, and returns the text that can now be shown."""
        self.token_ids.append(token)
        sampler, length, piece = self._sampler, len(self.token_ids), ""
        if token in sampler.rules.end:
            self.finish_reason = "stop"
        else:
            piece = self.text.push(token, may_stop=length >= sampler.settings.min_tokens)
            if self.text.stopped or length == sampler.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            piece += self.text.flush()
        if self.text.stopped:
            self.finish_reason = "stop"
        elif token in sampler.rules.end and (schema := sampler.settings.json_schema) is not None:
            check_answer(schema, self.text.text)
        return piece

    def _count_predicted(self, tree: Tree, verdict: Verdict, drafter: int) -> None:
        accepted, rejected = tree.outcomes(drafter, verdict.tokens[: verdict.accepted])
        self.stats.prediction_accepted += accepted
        self.stats.prediction_rejected += rejected


def _shortened(verdict: Verdict, length: int) -> Verdict:
    return replace(
        verdict,
        tokens=verdict.tokens[:length],
        logprobs=verdict.logprobs and verdict.logprobs[:length],
        nodes=verdict.nodes[:length],
        accepted=min(verdict.accepted, length),
        rejected=(),
    )
