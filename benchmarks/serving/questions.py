"""Spec-Bench's short questions, as the text that every side gets."""

import argparse
from typing import Any

from leadout.bench.prompts import WARM_UP, choose_prompts, even_sample
from leadout.checkpoints import open_checkpoint


class Questions:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.tokenizer = open_checkpoint(arguments.model).tokenizer()
        self._max_tokens = arguments.tokens
        self._short = [
            prompt
            for prompt in choose_prompts(arguments.data / "spec_bench.jsonl")
            if len(self.tokenizer.encode(prompt.text)) <= arguments.longest_prompt
        ]
        self.warm_up = self._body(WARM_UP.text)

    def take(self, count: int) -> list[dict[str, Any]]:
        """Greedy request bodies, all different, with the categories in turn."""
        if len(self._short) < count:
            raise SystemExit(
                f"only {len(self._short)} prompts are so short; raise --longest-prompt"
            )
        return [self._body(prompt.text) for prompt in even_sample(self._short, count)]

    def _body(self, question: str) -> dict[str, Any]:
        prompt = self.tokenizer.render_chat([{"role": "user", "content": question}])
        return {"prompt": prompt, "max_tokens": self._max_tokens, "temperature": 0}
