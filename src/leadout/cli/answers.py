"""Shows an answer as it is written: text on stdout, figures on stderr."""

import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from leadout.cli.flags.framing import Framing
from leadout.cli.output.progress import Bar
from leadout.cli.output.terminal import console, write
from leadout.cli.output.trace import Trace, legend
from leadout.cli.output.views import NoView, PlainView, RenderedView, View
from leadout.cli.startup import Loaded
from leadout.engine.inputs import Messages
from leadout.engine.results import Completion
from leadout.errors import LeadoutError
from leadout.files.batch_results import json_line
from leadout.settings import Settings
from leadout.text.chat import ChatEncoder, ChatPrompt


@dataclass(frozen=True, kw_only=True)
class Output:
    """How an answer is shown.

    Parameters
    ----------
    json
        Print one JSON object for an answer, with its tokens and figures.
    show_drafts
        Mark accepted, rejected and corrected tokens.
    plain
        On a terminal, print the text as it is, without rendering its Markdown.
    """

    json: bool = False
    show_drafts: bool = False
    plain: bool = False

    def check(self, settings: Settings) -> None:
        if self.json and self.show_drafts:
            raise LeadoutError("--json and --show-drafts both need stdout; choose one")
        if self.show_drafts and settings.num_beams > 1:
            raise LeadoutError("--show-drafts cannot trace beams; leave it out, or --num-beams")
        if (settings.logprobs, settings.prompt_logprobs) != (None, None) and not self.json:
            raise LeadoutError("log-probabilities show only in JSON; add --json")
        if settings.receipt and not self.json:
            raise LeadoutError("a receipt shows only in JSON; add --json")


OutputFlags = Annotated[Output, Parameter(name="*")]
DEFAULT_OUTPUT = Output()


@dataclass(frozen=True)
class Answerer:
    loaded: Loaded
    framing: Framing
    settings: Settings
    output: Output
    whole_lines: bool = False  # end the text with a newline in a pipe too

    def show_legend(self) -> None:
        if self.output.show_drafts:
            console.print(Text.from_ansi(legend(_has_colour())))

    def answer(
        self, messages: Messages, between_steps: Callable[[], None] = lambda: None
    ) -> Completion:
        bar = Bar("reading the prompt", "tokens")

        def prefilling(read: int, total: int) -> None:
            between_steps()
            bar.update(read, total)

        stream = self.framing.start(self.loaded.llm, messages, self.settings, prefilling)
        with closing(stream), closing(self._view(messages)) as view:
            try:
                for chunk in stream:
                    bar.hide()
                    view.add(chunk)
                    between_steps()
            finally:
                bar.hide()
            completion = stream.result()
        if self.output.json:
            write(json_line(as_json(completion, self.loaded.llm.digest)) + "\n")
        return completion

    def prompt(self, messages: Messages) -> ChatPrompt:
        encoder = ChatEncoder(self.loaded.tokenizer, self.loaded.llm.context)
        return self.framing.encode(encoder, messages)

    def _view(self, messages: Messages) -> View:
        tokenizer = self.loaded.tokenizer
        if self.output.json:
            return NoView()
        if self.output.show_drafts:
            return PlainView(Trace(tokenizer, _has_colour()), self.whole_lines)
        if self._is_prose and sys.stdout.isatty() and Console().is_interactive:
            return RenderedView(self.prompt(messages).splitter())
        return PlainView(None, self.whole_lines)

    @property
    def _is_prose(self) -> bool:
        """Whether to render the answer as Markdown, which would garble raw text, JSON or an edited
        file."""
        settings = self.settings
        forms = settings.json_schema, settings.regex, settings.grammar, settings.prediction
        return not (self.output.plain or self.framing.raw or any(forms))


def as_json(completion: Completion, model_digest: str | None) -> dict[str, Any]:
    """An answer as `run --json`, `chat --json` and `batch` give it."""
    result = asdict(completion) | {"model_digest": model_digest}
    if receipt := result.pop("receipt"):
        result["receipt"] = receipt
    return result


def is_cut_by_context(completion: Completion, settings: Settings) -> bool:
    return completion.finish_reason == "length" and len(completion.token_ids) != settings.max_tokens


def closing_line(
    completion: Completion, settings: Settings, start_up: Mapping[str, float] | None = None
) -> str:
    stats, count = completion.stats, len(completion.token_ids)
    parts = ["LOSSY"] if completion.lossy else []
    parts.append(f"{count} token{'s' * (count != 1)}")
    if completion.finish_reason == "length":
        limit = "the context" if is_cut_by_context(completion, settings) else "--max-tokens"
        parts[-1] += f" (cut off by {limit})"
    if stats.target_calls:  # the first token comes with the prefill
        parts.append(f"{(count - 1) / stats.decode_seconds:.1f} tokens/s")
        if stats.drafted:
            parts.append(f"{stats.accepted / stats.drafted:.0%} of {stats.drafted} drafts accepted")
        parts.append(f"{(count - 1) / stats.target_calls:.2f} tokens per target pass")
    if settings.temperature > 0:
        parts.append(f"seed {completion.seed}")
    if stats.cached_tokens:
        parts.append(f"{stats.cached_tokens} of {stats.prompt_tokens} prompt tokens cached")
    if start_up is not None:
        stages = {**start_up, "prefill": stats.prefill_seconds}
        shares = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items())
        parts.append(f"start-up {sum(stages.values()):.1f} s ({shares})")
    return " | ".join(parts)


def _has_colour() -> bool:
    stdout = Console()
    return stdout.color_system is not None and not stdout.no_color
