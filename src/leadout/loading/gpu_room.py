"""What a GPU must hold besides a model's weights, and whether a model fits this machine."""

import os
from bisect import bisect
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from leadout.backends.native.model import CACHE_FORMATS, read_architecture
from leadout.backends.native.weights import estimate_bytes
from leadout.cache.paged import cache_bytes
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.heads import MtpPart
from leadout.errors import LeadoutError
from leadout.kernels import CacheLayout
from leadout.loading.automatic import OWN_HEAD, candidates
from leadout.loading.memory import WORKING_BYTES
from leadout.machine import available_memory
from leadout.settings import LoadSettings

# Unless a context is given, the cache gets room for an agent's long conversation. On a small GPU it
# gets only a share of the memory, but still enough for a short one.
LONG_CONTEXT, SHORT_CONTEXT, CACHE_SHARE = 32768, 2048, 4
UNKNOWN_DRAFTER_SHARE = 16  # of the model's size, for a drafter that has yet to be downloaded


@dataclass(frozen=True)
class Fit:
    device: Literal["GPU", "GPU and CPU", "CPU"]
    context: int  # the most tokens whose cache fits too


def cache_layout(checkpoint: Checkpoint, cache: str) -> CacheLayout:
    return CacheLayout(read_architecture(checkpoint).layer_states, CACHE_FORMATS[cache])


def cache_room(checkpoint: Checkpoint, settings: LoadSettings, free: int) -> int:
    """The bytes to leave for the cache, on a GPU that has `free`."""
    layout, limit = (
        cache_layout(checkpoint, settings.cache),
        read_architecture(checkpoint).context_length,
    )
    if settings.context:
        return cache_bytes(layout, settings.context)
    long, short = (
        cache_bytes(layout, min(tokens, limit)) for tokens in (LONG_CONTEXT, SHORT_CONTEXT)
    )
    return max(min(long, free // CACHE_SHARE), short)


def drafter_room(target: Checkpoint, draft: object, settings: LoadSettings, free: int) -> int:
    """The bytes to leave for what `draft` will load. It uses no network."""
    size = estimate_bytes(target, settings.weights)
    if draft == "auto":
        found = candidates(target.config, target.parameter_count, size, target, lambda: False)
        draft = next((candidate.name for candidate in found), None)
    if not isinstance(draft, str | os.PathLike) or draft == "lookup":
        return 0
    weights = None if settings.draft_weights == "stored" else settings.draft_weights or "int8"
    try:
        checkpoint = (
            MtpPart(target) if draft == OWN_HEAD else open_checkpoint(draft, download=False)
        )
        needed = estimate_bytes(checkpoint, weights)
    except LeadoutError:
        return size // UNKNOWN_DRAFTER_SHARE
    with suppress(LeadoutError):  # only a draft model has an architecture; a head's cache is small
        needed += 0 if draft == OWN_HEAD else cache_room(checkpoint, settings, free // CACHE_SHARE)
    return needed


def fit_of(checkpoint: Checkpoint, gpu_free: int | None) -> Fit | None:
    """Where a native model would run with the default settings, from its config and headers."""
    settings, size = LoadSettings(), estimate_bytes(checkpoint, None)
    layout, limit = (
        cache_layout(checkpoint, settings.cache),
        read_architecture(checkpoint).context_length,
    )

    def tokens_in(room: int) -> int:
        return bisect(range(1, limit + 1), room, key=lambda tokens: cache_bytes(layout, tokens))

    host = available_memory() - WORKING_BYTES
    if gpu_free is not None:
        free = gpu_free - drafter_room(checkpoint, "auto", settings, gpu_free)
        cache = cache_room(checkpoint, settings, gpu_free)
        if size + cache <= free:
            return Fit("GPU", tokens_in(free - size))
        if cache < free and size + cache <= free + host:
            return Fit("GPU and CPU", tokens_in(cache))
    return Fit("CPU", tokens) if (tokens := tokens_in(host - size)) else None
