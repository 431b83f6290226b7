"""The sampler and the coupled rule's noise in torch, so that logits need not leave the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leadout.backends.torch.graphs import Graphs, bucket
from leadout.backends.torch.orders import Choice
from leadout.speculation.drafts import CONTENDERS

WIDTH = 1 + CONTENDERS  # of a result: the token, which float32 holds exactly, then the best scores


def choose(graphs: Graphs, logits: Tensor, choices: Sequence[Choice]) -> Tensor:
    """[rows, vocabulary] to [rows, WIDTH]."""
    rows, size = logits.shape
    padded = [*choices, *[choices[-1]] * (bucket(rows) - rows)]
    if len(padded) > rows:
        logits = torch.nn.functional.pad(logits, (0, 0, 0, len(padded) - rows))
    if not any(choice.temperature for choice in choices):
        return graphs.run(_greedy, logits)[:rows]
    settings = [
        (c.temperature and max(c.temperature, 1e-30), c.top_k or size, c.top_p, c.min_p)
        for c in padded
    ]
    keys = np.array([choice.key for choice in padded], np.uint64).view(np.int64)
    ranked = any(0 < choice.top_k < size or choice.top_p < 1 for choice in choices)
    return graphs.run(_sampled, logits, np.array(settings, np.float32), keys, ranked=ranked)[:rows]


def _greedy(logits: Tensor) -> Tensor:
    return _best(_below_peak(logits))


def _sampled(logits: Tensor, settings: Tensor, keys: Tensor, *, ranked: bool) -> Tensor:
    temperature, top_k, top_p, min_p = settings[:, :, None].unbind(1)
    scores = _below_peak(logits) / temperature.masked_fill(temperature == 0, 1)
    dropped = scores.exp() < min_p
    if ranked:
        order = logits.argsort(dim=1, descending=True, stable=True)  # ties go to the lower id
        weights = scores.gather(1, order).exp()
        beyond = torch.arange(logits.shape[1], device=logits.device) >= top_k
        mass = weights.masked_fill(beyond, 0).cumsum(1)
        beyond[:, 1:] |= (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)
        dropped |= torch.zeros_like(beyond).scatter(1, order, beyond)
    noise = gumbel(keys, logits.shape[1]) * (temperature > 0)
    return _best((scores + noise).masked_fill(dropped, -torch.inf))


def _below_peak(logits: Tensor) -> Tensor:
    """A row with no finite largest logit comes out as NaN."""
    logits = logits.float()
    peak = logits.amax(1, keepdim=True)
    return logits - peak.masked_fill(peak.isinf(), torch.nan)


def _best(scores: Tensor) -> Tensor:
    best = scores.topk(min(CONTENDERS, scores.shape[1])).values
    best = torch.nn.functional.pad(best, (0, CONTENDERS - best.shape[1]), value=-torch.inf)
    return torch.cat([scores.argmax(1, keepdim=True).float(), best], 1)


def gumbel(keys: Tensor, size: int) -> Tensor:
    """-log(-log u) for each key and token id, where u is the kernels' `uniform(key, id)`."""
    counters = torch.arange(1, size + 1, device=keys.device) * _signed(0x9E3779B97F4A7C15)
    bits = _shifted(_scrambled(keys[:, None] ^ _scrambled(counters)), 12)
    # Tokens win where u is near 1, so it is 1 - u that float32 has to hold well.
    complement = ((2**52 - 1 - bits).float() + 0.5) * 2.0**-52
    return -(-torch.log1p(-complement.clamp(max=1 - 2.0**-24))).log()


def _scrambled(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """An unsigned shift. torch computes only with signed 64-bit integers."""
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _signed(number: int) -> int:
    return number - 2**64
