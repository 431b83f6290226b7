"""After a slow answer, one line on what would be faster on this machine."""

import hashlib
from contextlib import suppress

from platformdirs import user_state_path

from leadout.cli.output.terminal import note
from leadout.cli.startup import Loaded
from leadout.engine.results import Completion
from leadout.machine import default_threads
from leadout.model import BackendModel, describe
from leadout.settings import LoadSettings, Settings

SLOW_TOKENS_PER_SECOND = 25
FEWEST_TOKENS = 8  # a shorter answer's speed is mostly noise
# A smaller model is slow only on a busy machine, which no flag helps.
SMALLEST_WEIGHT_BYTES = 200 * 10**6


def advise_if_slow(
    loaded: Loaded, loading: LoadSettings, settings: Settings, completion: Completion
) -> None:
    """Each piece of advice is given only once for each model."""
    model, count = describe(loaded.target.model), len(completion.token_ids)
    is_slow = count - 1 < SLOW_TOKENS_PER_SECOND * completion.stats.decode_seconds
    if not is_slow or count < FEWEST_TOKENS or model.weight_bytes < SMALLEST_WEIGHT_BYTES:
        return
    advice = _faster(model, loading, settings)
    if advice and _is_first_time(f"{loaded.target.name}: {advice}"):
        note(f"faster on this machine: {advice}", "none")


def _faster(model: BackendModel, loading: LoadSettings, settings: Settings) -> str:
    ways = []
    if not settings.speculate:
        ways.append("leave out --no-speculate")
    if model.device == "cpu" and loading.threads and loading.threads < (cores := default_threads()):
        ways.append(f"--threads {cores} uses all the cores")
    if model.backend == "native":
        # Decoding is bound by memory, so its speed follows the size of the weights.
        if model.weight_format in ("F32", "F16", "BF16"):
            ways.append(
                "--weights int8 (nearly the same quality) or --weights int4 (fastest, at some "
                "cost in quality)"
            )
        elif model.weight_format == "Q8_0":
            smaller = "--weights int4" if loading.weights else "a Q4_K_M file of this model"
            ways.append(f"{smaller} (at some cost in quality)")
    return "; ".join(ways)


def _is_first_time(advice: str) -> bool:
    """Records the advice as an empty file. Where that fails, it is given every time."""
    digest = hashlib.sha256(advice.encode(errors="surrogateescape")).hexdigest()
    record = user_state_path("leadout") / "advice-given-v1" / digest[:16]
    with suppress(OSError):
        if record.exists():
            return False
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return True
