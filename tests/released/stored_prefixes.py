"""The models and the prompt that made the prefix stores in stored/prefix-stores.

Users have such stores, so none is ever written anew. `python -m tests.released.stored_prefixes`
makes those that are missing.
"""

import tempfile
from pathlib import Path

from tests.released.golden_models import frozen_seed
from tests.support.gguf_files import write_gguf
from tests.support.stored_prefixes import ask, start
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5

STORES = Path(__file__).resolve().with_name("stored") / "prefix-stores"
WORDS = [3 + 37 * n * n % 297 for n in range(70)]
PROMPT = [*WORDS[:40], 2, *WORDS[40:], 2, 9]  # two messages, which fill two pages
SALT = "a user's secret"


def _dense(folder):
    return write_llama(folder / "model", seed=frozen_seed(), num_hidden_layers=1), {}


def _gguf(folder):
    write_gguf(_dense(folder)[0], folder / "model.gguf")
    return folder / "model.gguf", {}


def _with_a_draft_model(folder):
    draft = write_llama(folder / "draft", seed=frozen_seed(), noise=0.04, num_hidden_layers=1)
    return _dense(folder)[0], {"draft": draft, "weights": "int8", "cache": "f32"}


def _windowed(folder):
    return write_gemma4(folder / "model", seed=frozen_seed()), {}


def _recurrent(folder):
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return write_qwen3_5(folder / "model", seed=frozen_seed(), **shape), {}


def _with_a_head(folder):
    return _recurrent(folder)[0], {"draft": "auto"}


# Each writes a model into a folder, and returns its path and the options to start it with.
CASES = {
    "dense": _dense,
    "gguf": _gguf,
    "draft-model": _with_a_draft_model,
    "windowed": _windowed,
    "recurrent": _recurrent,
    "head": _with_a_head,
}


def answer(engine):
    """Under the rejection rule, the text depends on the drafter's cache too."""
    drafting = {"draft_length": 2, "rule": "rejection"} if engine.drafts.drafters else {}
    return ask(engine, PROMPT, SALT, **drafting)


def record_missing():
    for name, write in CASES.items():
        if not (store := STORES / name).exists():
            with tempfile.TemporaryDirectory() as folder:
                model, options = write(Path(folder))
                answer(start(model, store, **options))


if __name__ == "__main__":
    record_missing()
