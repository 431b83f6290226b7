"""What /metrics reports."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from leadout.engine.llm_engine import LLMEngine
from leadout.engine.results import Chunk, Completion

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
TOKENS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
TENTHS = tuple(tenth / 10 for tenth in range(11))


class Metrics:
    def __init__(self, engine: LLMEngine) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "HTTP responses.", "status")
        self.answers = self._counter("answers", "Answers, by how they ended.", "end")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of finished answers.")
        self._cached = self._counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._written = self._counter("completion_tokens", "Tokens written.")
        self._drafted = self._counter("drafted_tokens", "Drafts verified.")
        self._accepted = self._counter("accepted_tokens", "Drafts accepted.")
        self._acceptance = self._histogram(
            "acceptance_ratio", "Share of an answer's drafts that were accepted.", TENTHS
        )
        self._per_pass = self._histogram("tokens_per_pass", "Tokens a pass gave an answer.", TOKENS)
        self.pass_seconds = self._histogram("pass_seconds", "One pass, with its drafting.", SECONDS)
        self.first_token_seconds = self._histogram(
            "first_token_seconds", "From a request's arrival to an answer's first token.", SECONDS
        )
        self.answer_seconds = self._histogram(
            "answer_seconds", "From a request's arrival to an answer's last token.", SECONDS
        )
        self.stalled = self._gauge("stalled_streams", "Streams that wait for their client to read.")
        running = self._gauge("running_answers", "Answers being written.")
        running.set_function(lambda: engine.scheduler.running)
        waiting = self._gauge("queue_length", "Answers that wait for a place in the batch.")
        waiting.set_function(lambda: engine.scheduler.waiting)
        prefixes = self._gauge("prefix_cache_bytes", "Memory that the prefix cache holds.")
        prefixes.set_function(lambda: engine.caches.prefixes.nbytes)

    def count_chunk(self, chunk: Chunk) -> None:
        self._written.inc(len(chunk.token_ids))
        self._drafted.inc(chunk.drafted)
        self._accepted.inc(chunk.accepted)
        self._per_pass.observe(len(chunk.token_ids))

    def count_answer(self, completion: Completion) -> None:
        stats = completion.stats
        self.answers.labels(completion.finish_reason).inc()
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens)
        if stats.drafted:
            self._acceptance.observe(stats.accepted / stats.drafted)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"leadout_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"leadout_{name}", meaning, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(f"leadout_{name}", meaning, buckets=buckets, registry=self.registry)


class CountResponses:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._requests = app, metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            # The page has its Markdown rendered several times a second, which is no API traffic.
            if message["type"] == "http.response.start" and scope["path"] != "/page/markdown":
                self._requests.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)
