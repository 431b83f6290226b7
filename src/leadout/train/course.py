"""From prompts or a text to a saved draft: collect examples, fit, save, and race against auto."""

import hashlib
import logging
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from leadout.backends.native.eagle3 import usual_layers
from leadout.backends.torch.model import memory_errors
from leadout.backends.torch.opening import open_device
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.folder import FolderCheckpoint
from leadout.checkpoints.provenance import signature_of, stamp
from leadout.engine.inputs import RequestMaker, Target
from leadout.engine.request import Request
from leadout.errors import LeadoutError
from leadout.files import Prompt
from leadout.llm import LLM
from leadout.loading import backends
from leadout.loading.drafts import DraftLoader
from leadout.loading.heads import tappable
from leadout.loading.load import load_target
from leadout.settings import LoadSettings, Settings
from leadout.train.distill import DistilledDraft, require_room
from leadout.train.examples import Example, Examples
from leadout.train.fitting import BEST, LATEST, Fitting, reuse_freed_memory
from leadout.train.head import HeadStudent
from leadout.train.ngram import text_pieces
from leadout.train.student import Student
from leadout.train.teacher import TOP, Teacher
from leadout.train.workshop import Workshop, claim

# The shares of the time by which each stage ends.
COLLECTING, FITTING = 0.5, 0.95
RACE_PROMPTS, RACE_TOKENS = 16, 128

Progress = Callable[[str, int, int], None]  # a stage, and how far it has come of how far

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class Questions:
    prompts: Sequence[Prompt]
    start: Callable[[RequestMaker, Prompt, Settings], Request]
    framing: str  # whatever else decides the prompts' tokens


@dataclass(frozen=True)
class Course:
    model: Checkpoint
    draft: FolderCheckpoint | None  # None for a head
    material: Questions | str
    loading: LoadSettings
    temperature: float
    max_tokens: int

    @property
    def digest(self) -> str:
        data = self.material
        if isinstance(data, Questions):
            data = ascii(([(p.text, p.messages) for p in data.prompts], data.framing))
        models = self.model.fingerprint, self.draft and self.draft.fingerprint, self.loading.weights
        parts = models, data, self.temperature, self.max_tokens
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Outcome:
    alpha_before: float
    alpha_after: float
    held_out: int
    rival: str  # what auto takes
    speed: float  # in tokens a second, on held-out prompts
    rival_speed: float
    raced: int


def run_course(course: Course, out: Path, minutes: float, progress: Progress) -> Outcome:
    device = open_device(course.loading.device or _best_device())
    backends.set_torch_threads(course.loading.threads)
    if course.draft:
        require_room(course.draft, device)
    target, loader = load_target(course.model.name, course.loading)
    if isinstance(course.material, str) and target.rules.decoder_start is not None:
        raise LeadoutError("an encoder-decoder cannot score a text by itself; give --prompts")
    columns = [] if course.draft else tappable(target).tap(usual_layers(tappable(target).layers))

    with claim(out), memory_errors(str(device)):
        workshop = Workshop(out, course.digest, minutes)
        journal, examples = workshop.journal, Examples(workshop.work / "examples")
        if journal.seconds > 1 or journal.curve:
            log.info("going on from minute %.1f of %g", journal.seconds / 60, minutes)
        if not journal.collected:
            _collect(course, target, Teacher(target, columns), examples, workshop, progress)
        if not journal.finished:
            reuse_freed_memory()
            student: Student = (
                DistilledDraft(course.draft, device)
                if course.draft
                else HeadStudent(target, examples, device)
            )
            _fit(Fitting(student, examples, workshop, course.temperature), workshop, progress)
            if (workshop.work / BEST).exists():  # or a run was killed just after moving it
                (workshop.work / BEST).replace(out / "model.safetensors")
            student.describe(out, stamp(target.name, signature_of(course.model)))
            journal.finished = True
            workshop.save_journal()
            (workshop.work / LATEST).unlink()
            del student
        return _race(course, target, loader, examples, workshop, progress)


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"


def _collect(
    course: Course,
    target: Target,
    teacher: Teacher,
    examples: Examples,
    workshop: Workshop,
    progress: Progress,
) -> None:
    def out_of_time() -> bool:
        return workshop.left(COLLECTING) <= 0 and len(examples) >= 2

    material = course.material
    made: Iterator[tuple[int, Example]]
    if isinstance(material, str):
        pieces = _cut(material, target, _context(course, target), course.max_tokens)
        stage, total = "scoring the text", len(pieces)
        wanted = (n for n in range(total) if n not in examples and not out_of_time())
        made = ((number, teacher.score(pieces[number])) for number in wanted)
    else:
        prompts = _shuffled(material.prompts)
        stage, total = "answering", len(prompts)
        requests = _requests(course, material, prompts, target, teacher, examples)
        made = teacher.answer(requests, out_of_time)
    for number, example in made:
        examples[number] = example
        workshop.save_journal()
        progress(stage, len(examples), total)
    if len(examples) < 2:
        shutil.rmtree(workshop.work)  # or the folder would refuse other data
        raise LeadoutError(
            "training needs two usable prompts or pieces of text at the very least, as one is "
            "held out; give more"
        )
    log.info("%s of %s examples, %s held out", len(examples), total, len(examples.held_out))
    workshop.journal.collected = True
    workshop.save_journal()


def _shuffled(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Without repeats, or a held-out prompt could be trained on too."""
    distinct = list({ascii((prompt.text, prompt.messages)): prompt for prompt in prompts}.values())
    random.Random(0).shuffle(distinct)
    return distinct


def _requests(
    course: Course,
    questions: Questions,
    prompts: Sequence[Prompt],
    target: Target,
    teacher: Teacher,
    examples: Examples,
) -> Iterator[tuple[int, Request]]:
    teacher.requests.context = _context(course, target)
    for number, prompt in enumerate(prompts):
        if number not in examples:
            settings = Settings(
                max_tokens=course.max_tokens,
                temperature=course.temperature,
                seed=number,
                logprobs=TOP,
            )
            try:
                yield number, questions.start(teacher.requests, prompt, settings)
            except LeadoutError as error:
                log.warning("line %s is left out: %s", prompt.line, error)


def _context(course: Course, target: Target) -> int:
    """The longest text that both models can read."""
    config = course.draft.config if course.draft else {}
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    return min(target.model.context_length, limit if isinstance(limit, int) else 2**31)


def _cut(text: str, target: Target, context: int, most: int) -> list[list[int]]:
    encode, length = target.tokenizer.encode, max(min(most, context - 2), 4)
    tokens = [token for part in text_pieces(text) for token in encode(part, special_tokens=False)]
    opening = [token for token in encode("a")[:1] if token == target.rules.start]
    pieces = [opening + tokens[at : at + length] for at in range(0, len(tokens) - 3, length)]
    random.Random(0).shuffle(pieces)
    return pieces


def _fit(fitting: Fitting, workshop: Workshop, progress: Progress) -> None:
    journal = workshop.journal
    for alpha in fitting.run(until=FITTING):
        if alpha is not None:
            minute, tokens = workshop.seconds / 60, f"{journal.tokens:,}"
            log.info("minute %.1f, %s tokens trained on: held-out α %.3f", minute, tokens, alpha)
        progress("training, %", int(100 * journal.progress), 100)


def _race(
    course: Course,
    target: Target,
    loader: DraftLoader,
    examples: Examples,
    workshop: Workshop,
    progress: Progress,
) -> Outcome:
    """Both write the same answers, by turns."""
    sides = [LLM(target, loader.load(draft)) for draft in (workshop.out, "auto")]
    numbers, tokens, seconds = examples.held_out[:RACE_PROMPTS], [0, 0], [0.0, 0.0]
    most = min(course.max_tokens, RACE_TOKENS)
    for turn, example in enumerate(map(examples.__getitem__, numbers[:1] + numbers)):
        opening = max(example.first, len(example.tokens) // 4 * isinstance(course.material, str))
        prompt = example.source.tolist() or example.tokens[:opening].tolist()
        for side in (0, 1) if turn % 2 else (1, 0):
            answer = sides[side].generate(
                prompt, max_tokens=most if turn else 16, temperature=course.temperature, seed=turn
            )
            sides[side].clear_cache()
            if turn:  # the first turn only warms up
                tokens[side] += len(answer.token_ids) - 1
                seconds[side] += answer.stats.decode_seconds
        progress("timing", turn, len(numbers))
        if turn and workshop.left(1) <= 0:
            break
    speed, rival = (count / (time or 1) for count, time in zip(tokens, seconds, strict=True))
    alphas = [alpha for _, _, alpha in workshop.journal.curve]
    held_out = len(examples.held_out)
    return Outcome(alphas[0], max(alphas), held_out, sides[1].draft, speed, rival, turn)
