"""Finds what a transformers model supports, from what it declares and from trial passes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from leadout.backends.torch.passes import Caller
from leadout.backends.torch.replay_cache import ReplayCache
from leadout.backends.torch.slot_cache import SlotCache, Windows, score_packed
from leadout.errors import LeadoutError
from leadout.model import Span

MASKED_LAYERS = frozenset({"full_attention", "sliding_attention"})
PLAIN_LAYERS = MASKED_LAYERS | {"chunked_attention"}
TEXT, STRAY = (11, 7, 13, 5), 9  # any vocabulary has these ids
# Tolerances, relative to the spread of the logits. They are above the error from rounding, and
# below the error from one wrong token in TEXT.
FLOAT32_ERROR, COARSE_ERROR = 1e-3, 0.15


@dataclass(frozen=True)
class Traits:
    vocab_size: int
    trees: bool  # it follows a 4D mask and position ids, so sequences can share a pass too
    rolls_back: bool
    keeps_state: bool  # otherwise the whole text is read again for each token
    windows: Windows
    cache_bytes_per_token: int


@torch.inference_mode()
def read_traits(module: Any) -> Traits:
    call, windows = Caller(module), _windows(module.config.get_text_config(decoder=True))
    encoded, expected = _reference(call)
    is_fine = call.dtype in (torch.float32, torch.float64) and call.device.type == "cpu"
    allowed = (FLOAT32_ERROR if is_fine else COARSE_ERROR) * float(expected.std())

    def passes(trial: Callable[[], torch.Tensor]) -> bool:
        try:
            return float((trial().float() - expected).square().mean().sqrt()) <= allowed
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a model that cannot do this may fail in any way
            return False

    cache = SlotCache(encoded)
    rolls_back = (
        windows.keys() <= PLAIN_LAYERS
        and not getattr(module, "_is_stateful", False)
        and passes(partial(_rolled_back, call, windows, cache))
    )
    size = sum(tensor[..., 0, :].nbytes for pair in cache.layers.values() for tensor in pair)
    # A model's own code may apply a window or a bias by slot, which would break trees. A short
    # trial cannot reveal that, so the model must declare that it follows our mask.
    trees = (
        rolls_back
        and windows.keys() <= MASKED_LAYERS
        and call.takes_positions
        and module.is_backend_compatible()
        and module.config._attn_implementation in ("sdpa", "eager")
        and passes(partial(_branched, call, windows, cache))
    )
    keeps_state = rolls_back or passes(partial(_interleaved, call, encoded))
    return Traits(expected.shape[1], trees, rolls_back, keeps_state, windows, size)


def _windows(config: Any) -> Windows:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        chunked = getattr(config, "attention_chunk_size", None)
        kinds = [
            "sliding_attention" if window else "chunked_attention" if chunked else "full_attention"
        ]
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}


def _reference(call: Caller) -> tuple[Any, torch.Tensor]:
    """The encoder's output and the logits for TEXT, from a plain call of the model."""
    name = type(call.module).__name__
    try:
        encoded = call.encode(TEXT)
        logits = call(TEXT, [len(TEXT) - 1], encoded, None)[0].float()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise LeadoutError(
            f"{name} cannot score text ({one_line(error)}); "
            "use a causal or encoder-decoder language model with its output head"
        ) from error
    if logits.isnan().any():
        raise LeadoutError(
            f"{name} gives NaN logits in {call.dtype}; check its weights, or use a wider dtype"
        )
    if call.module.training and not logits.equal(
        call(TEXT, [len(TEXT) - 1], call.encode(TEXT), None)[0].float()
    ):
        raise LeadoutError(f"{name} is in training mode, with dropout; call its eval() first")
    return encoded, logits


def _rolled_back(call: Caller, windows: Windows, cache: SlotCache) -> torch.Tensor:
    score_packed(call, windows, [Span(cache, [*TEXT[:2], STRAY], [-1, 0, 1], 0)])
    cache.keep(2)
    return score_packed(call, windows, [Span(cache, TEXT[2:], [1, 2], 1)])


def _branched(call: Caller, windows: Windows, cache: SlotCache) -> torch.Tensor:
    cache.keep(2)
    other = Span(SlotCache(None), [STRAY], [-1], 0)
    return score_packed(call, windows, [other, Span(cache, [STRAY, *TEXT[2:]], [1, 1, 3], 1)])


def _interleaved(call: Caller, encoded: Any) -> torch.Tensor:
    """Test two sequences in turn, since some models keep state in their layers, which the two would
    share."""
    cache, other = (ReplayCache(call, encoded, keeps_state=True) for _ in range(2))
    cache.score(TEXT[:-1], 1)
    other.score([STRAY, STRAY], 1)
    return cache.score(TEXT[-1:], 1)[0]


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:200] or type(error).__name__
    return "".join(char if char.isprintable() else " " for char in text)
