"""What each experiment runs, at its default size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

NGRAM_ORDERS = MappingProxyType({"unigram": 1, "bigram": 2})
CHEN_LENGTH = 4
SWEPT_LENGTHS = (1, 2, CHEN_LENGTH, 7, 10)

T5_SMALL = "google/flan-t5-small"
SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class Task:
    title: str
    file: str
    max_tokens: int
    words: range  # only prompts of this length are used, to keep the prefill short
    chat: bool = False
    stop: tuple[str, ...] = ()


WMT = Task("English-German", "wmt14_en_de.jsonl", 40, range(10, 26))
CNN = Task("CNN/DailyMail", "cnn_dailymail.jsonl", 40, range(80, 176))
LM1B = Task("lm1b", "lm1b.txt", 24, range(1, 100))
DIALOG = Task("Dialog", "spec_bench.jsonl", 32, range(1, 121), chat=True)
XSUM = Task("XSum", "xsum.jsonl", 40, range(50, 111), chat=True)
# A function's body ends where a line starts at the margin.
_MARGIN = ("\ndef ", "\nclass ", "\nif ", "\nprint", "\nassert", "\n#", "\n```")
HUMANEVAL = Task("HumanEval", "humaneval.jsonl", 96, range(1, 61), stop=_MARGIN)


@dataclass(frozen=True)
class Case:
    task: Task
    prompts: int
    temperature: float
    top_p: float = 1.0
    swept: int = 0  # of the prompts, how many also run at every length of the sweep

    @property
    def title(self) -> str:
        nucleus = f", nucleus {self.top_p:g}" if self.top_p < 1 else ""
        return f"{self.task.title}, T={self.temperature:g}{nucleus}"


@dataclass(frozen=True)
class Experiment:
    name: str
    target: str
    drafts: Mapping[str, str]  # by label, a model or a key of NGRAM_ORDERS
    cases: tuple[Case, ...]
    stand_in: str  # takes the place of every model in a smoke run
    timed: bool = False
    draft_length: int | None = None  # by default, the best for a pilot's α and c

    def scaled(self, scale: float) -> "Experiment":
        def size(count: int) -> int:
            return count and max(2, round(count * scale))

        cases = [replace(c, prompts=size(c.prompts), swept=size(c.swept)) for c in self.cases]
        return replace(self, cases=tuple(cases))

    def small(self) -> "Experiment":
        drafts = {k: v if v in NGRAM_ORDERS else self.stand_in for k, v in self.drafts.items()}
        cases = [replace(case, task=replace(case.task, max_tokens=12)) for case in self.cases]
        return replace(self, target=self.stand_in, drafts=drafts, cases=tuple(cases))


_TABLES = {name: name for name in NGRAM_ORDERS}

EXPERIMENTS = (
    Experiment(
        "t5",
        "google/flan-t5-large",
        {"small": T5_SMALL, "base": "google/flan-t5-base", **_TABLES},
        (Case(WMT, 9, 0), Case(CNN, 6, 0), Case(WMT, 8, 1), Case(CNN, 5, 1)),
        stand_in=T5_SMALL,
        timed=True,
    ),
    Experiment(
        "gpt",
        "openai-community/gpt2",
        {"distilgpt2": "distilbert/distilgpt2", **_TABLES},
        (Case(LM1B, 20, 0), Case(LM1B, 20, 1)),
        stand_in="distilbert/distilgpt2",
    ),
    Experiment(
        "lamda",
        SMOL_1_7B,
        {"135M": SMOL_135M, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"},
        (Case(DIALOG, 8, 0), Case(DIALOG, 8, 1)),
        stand_in=SMOL_135M,
    ),
    Experiment(
        "chinchilla",
        SMOL_1_7B,
        {"135M": SMOL_135M},
        (
            Case(XSUM, 9, 1, top_p=0.8, swept=3),
            Case(HUMANEVAL, 14, 0.8, top_p=0.95, swept=3),
            Case(XSUM, 5, 0),
        ),
        stand_in=SMOL_135M,
        timed=True,
        draft_length=CHEN_LENGTH,
    ),
)
