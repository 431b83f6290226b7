"""The training schedule: collect a dataset, train, save, and time the new draft against auto."""

import hashlib
import json
import logging
import random
import shutil
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from leadout.backends.native.heads.eagle3 import usual_layers
from leadout.backends.torch.model import memory_errors
from leadout.backends.torch.opening import open_device
from leadout.checkpoints import Checkpoint, version1
from leadout.checkpoints.folder import FolderCheckpoint
from leadout.checkpoints.provenance import signature_of, stamp
from leadout.engine.inputs import InputProcessor, Target
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError
from leadout.files import Prompt
from leadout.llm import LLM
from leadout.loading import backends
from leadout.loading.drafts import DraftLoader
from leadout.loading.heads import tappable
from leadout.loading.load import load_target
from leadout.settings import LoadSettings, Settings
from leadout.train.dataset import Dataset, Example
from leadout.train.distill import DistilledDraft, require_room
from leadout.train.head import HeadStudent
from leadout.train.ngram import text_pieces
from leadout.train.run_folder import RunFolder, lock_run_folder
from leadout.train.student import Student
from leadout.train.teacher import TOP, Teacher
from leadout.train.trainer import BEST, LATEST, Trainer, reuse_freed_memory

# When each stage ends, as a share of --minutes.
COLLECTION_ENDS, TRAINING_ENDS = 0.5, 0.95
TIMED_PROMPTS, TIMED_TOKENS = 16, 128

Progress = Callable[[str, int, int], None]  # takes the stage, the units done, and their total

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class PromptSource:
    prompts: abc.Sequence[Prompt]
    start: Callable[[InputProcessor, Prompt, Settings], Sequence]
    framing: Mapping[str, Any]  # the template and flags, which also decide the prompts' tokens


@dataclass(frozen=True)
class TrainingJob:
    model: Checkpoint
    draft: FolderCheckpoint | None  # None for a head
    source: PromptSource | str
    loading: LoadSettings
    temperature: float
    max_tokens: int

    @property
    def digest(self) -> str:
        """Stored with a run, which resumes only if it matches. Releases must agree on it."""
        data: object = self.source
        if isinstance(data, PromptSource):
            # Flags that are not set are left out, so that a new flag changes no stored digest.
            flags = sorted(
                (name, value) for name, value in data.framing.items() if value is not None
            )
            data = [(prompt.text, prompt.messages) for prompt in data.prompts], flags
        models = self.model.digest, self.draft and self.draft.digest, self.loading.weights
        parts = models, data, float(self.temperature), self.max_tokens
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def version1_digest(self) -> str:
        """What a journal of version 1 holds in place of `digest`."""
        data = self.source
        if isinstance(data, PromptSource):
            names = "raw", "system", "chat_template", "template_kwargs", "tools"
            flags = ", ".join(f"{name}={data.framing[name]!a}" for name in names)
            data = ascii(([(p.text, p.messages) for p in data.prompts], f"Framing({flags})"))
        draft = self.draft and version1.fingerprint(self.draft)
        models = version1.fingerprint(self.model), draft, self.loading.weights
        parts = models, data, self.temperature, self.max_tokens
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class TrainingResult:
    alpha_before: float
    alpha_after: float
    held_out: int
    auto_draft: str  # the draft that `auto` chooses for this model
    speed: float  # tokens per second, on held-out prompts
    auto_speed: float
    timed_prompts: int


def run_schedule(job: TrainingJob, out: Path, minutes: float, progress: Progress) -> TrainingResult:
    device = open_device(job.loading.device or _best_device())
    backends.set_torch_threads(job.loading.threads)
    if job.draft:
        require_room(job.draft, device)
    # By default the student has the GPU to itself.
    loading = replace(job.loading, device=job.loading.device or "cpu")
    target, loader = load_target(job.model.name, loading, draft=None)
    if isinstance(job.source, str) and target.rules.decoder_start is not None:
        raise LeadoutError("an encoder-decoder cannot score a text by itself; give --prompts")
    columns = [] if job.draft else tappable(target).tap(usual_layers(tappable(target).layers))

    with lock_run_folder(out), memory_errors(str(device)):
        folder = RunFolder(out, job.digest, minutes, job.version1_digest)
        state, dataset = folder.state, Dataset(folder.work / "examples")
        if state.seconds > 1 or state.curve:
            log.info("resuming from minute %.1f of %g", state.seconds / 60, minutes)
        if not state.collected:
            _collect(job, target, Teacher(target, columns), dataset, folder, progress)
        if not state.finished:
            reuse_freed_memory()
            student: Student = (
                DistilledDraft(job.draft, device)
                if job.draft
                else HeadStudent(target, dataset, device)
            )
            _train(Trainer(student, dataset, folder, job.temperature), folder, progress)
            if (folder.work / BEST).exists():  # absent if a run was killed just after moving it
                (folder.work / BEST).replace(out / "model.safetensors")
            student.write_config(out, stamp(target.name, signature_of(job.model)))
            state.finished = True
            folder.save_state()
            (folder.work / LATEST).unlink()
            del student
        return _compare_with_auto(job, target, loader, dataset, folder, progress)


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"


def _collect(
    job: TrainingJob,
    target: Target,
    teacher: Teacher,
    dataset: Dataset,
    folder: RunFolder,
    progress: Progress,
) -> None:
    def out_of_time() -> bool:
        return folder.seconds_left(COLLECTION_ENDS) <= 0 and len(dataset) >= 2

    source = job.source
    examples: Iterator[tuple[int, Example]]
    if isinstance(source, str):
        pieces = _cut(source, target, _context(job, target), job.max_tokens)
        stage, total = "scoring the text", len(pieces)
        wanted = (n for n in range(total) if n not in dataset and not out_of_time())
        examples = ((number, teacher.score(pieces[number])) for number in wanted)
    else:
        prompts = _shuffled(source.prompts)
        stage, total = "answering", len(prompts)
        sequences = _sequences(job, source, prompts, target, teacher, dataset)
        examples = teacher.answer(sequences, out_of_time)
    for number, example in examples:
        dataset[number] = example
        folder.save_state()
        progress(stage, len(dataset), total)
    if len(dataset) < 2:
        shutil.rmtree(folder.work)  # so that a run with other data may use the folder
        raise LeadoutError(
            "training needs two usable prompts or pieces of text at the very least, as one is "
            "held out; give more"
        )
    log.info("%s of %s examples, %s held out", len(dataset), total, len(dataset.held_out))
    folder.state.collected = True
    folder.save_state()


def _shuffled(prompts: abc.Sequence[Prompt]) -> list[Prompt]:
    """Repeats are dropped, so that no held-out prompt is also trained on."""
    distinct = list({ascii((prompt.text, prompt.messages)): prompt for prompt in prompts}.values())
    random.Random(0).shuffle(distinct)
    return distinct


def _sequences(
    job: TrainingJob,
    source: PromptSource,
    prompts: abc.Sequence[Prompt],
    target: Target,
    teacher: Teacher,
    dataset: Dataset,
) -> Iterator[tuple[int, Sequence]]:
    teacher.inputs.context = _context(job, target)
    for number, prompt in enumerate(prompts):
        if number not in dataset:
            settings = Settings(
                max_tokens=job.max_tokens,
                temperature=job.temperature,
                seed=number,
                logprobs=TOP,
            )
            try:
                yield number, source.start(teacher.inputs, prompt, settings)
            except LeadoutError as error:
                log.warning("line %s is left out: %s", prompt.line, error)


def _context(job: TrainingJob, target: Target) -> int:
    """The longest text that both models can read."""
    config = job.draft.config if job.draft else {}
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    return min(target.model.context_length, limit if isinstance(limit, int) else 2**31)


def _cut(text: str, target: Target, context: int, max_tokens: int) -> list[list[int]]:
    encode, length = target.tokenizer.encode, max(min(max_tokens, context - 2), 4)
    tokens = [token for part in text_pieces(text) for token in encode(part, special_tokens=False)]
    opening = [token for token in encode("a")[:1] if token == target.rules.start]
    pieces = [opening + tokens[at : at + length] for at in range(0, len(tokens) - 3, length)]
    random.Random(0).shuffle(pieces)
    return pieces


def _train(trainer: Trainer, folder: RunFolder, progress: Progress) -> None:
    state = folder.state
    for alpha in trainer.run(until=TRAINING_ENDS):
        if alpha is not None:
            minute, tokens = folder.seconds / 60, f"{state.tokens:,}"
            log.info("minute %.1f, %s tokens trained on: held-out α %.3f", minute, tokens, alpha)
        progress("training, %", int(100 * state.progress), 100)


def _compare_with_auto(
    job: TrainingJob,
    target: Target,
    loader: DraftLoader,
    dataset: Dataset,
    folder: RunFolder,
    progress: Progress,
) -> TrainingResult:
    """Time both drafts on held-out prompts. They alternate, so that noise affects both alike."""
    sides = [LLM(target, loader.load(draft)) for draft in (folder.out, "auto")]
    numbers, tokens, seconds = dataset.held_out[:TIMED_PROMPTS], [0, 0], [0.0, 0.0]
    max_tokens = min(job.max_tokens, TIMED_TOKENS)
    for turn, example in enumerate(map(dataset.__getitem__, numbers[:1] + numbers)):
        opening = max(example.first, len(example.tokens) // 4 * isinstance(job.source, str))
        prompt = example.source.tolist() or example.tokens[:opening].tolist()
        for side in (0, 1) if turn % 2 else (1, 0):
            answer = sides[side].generate(
                prompt,
                max_tokens=max_tokens if turn else 16,
                temperature=job.temperature,
                seed=turn,
            )
            sides[side].clear_cache()
            if turn:  # the first turn only warms up
                tokens[side] += len(answer.token_ids) - 1
                seconds[side] += answer.stats.decode_seconds
        progress("timing", turn, len(numbers))
        if turn and folder.seconds_left(1) <= 0:
            break
    speed, auto_speed = (count / (time or 1) for count, time in zip(tokens, seconds, strict=True))
    alphas = [alpha for _, _, alpha in folder.state.curve]
    held_out = len(dataset.held_out)
    return TrainingResult(alphas[0], max(alphas), held_out, sides[1].draft, speed, auto_speed, turn)
