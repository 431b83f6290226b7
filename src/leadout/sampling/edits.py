"""`Sampler.adjusted` as data, so that a GPU can apply it without sending the logits to the host."""

import numpy as np

from leadout.cache.tokens import Tokens
from leadout.kernels import TOKEN_EDIT, Edits
from leadout.sampling.sampler import Sampler

ALWAYS = 2**31 - 1  # more drafts than any row follows


def edits_after(sampler: Sampler, tokens: Tokens) -> Edits | None:
    """All but the grammar. None if the settings or the model's rules need the host."""
    settings, rules = sampler.settings, sampler.rules
    by_place = rules.forced or rules.forced_last or rules.suppressed_first
    if settings.logits_processors or by_place or any(len(run) > 1 for run in rules.banned):
        return None
    none, bias = np.empty(0, np.int32), settings.logit_bias
    seen = tokens.distinct() if settings.repetition_penalty != 1 else none
    counts_answer = settings.presence_penalty or settings.frequency_penalty
    answer = np.array(tokens[sampler.prompt_length :], np.int32) if counts_answer else none
    used, counts = np.unique(answer, return_counts=True)
    missing = min(settings.min_tokens - len(tokens) + sampler.prompt_length, ALWAYS)
    masked = dict.fromkeys(rules.end if missing > 0 else (), missing)
    masked |= {run[0]: ALWAYS for run in rules.banned}

    ids = np.unique(np.concatenate([seen, used, np.array([*bias, *masked], np.int32)]))
    table = np.zeros(len(ids), TOKEN_EDIT)
    table["id"] = ids
    table["bias"][ids.searchsorted([*bias])] = np.array([*bias.values()], np.float32)
    table["is_seen"][ids.searchsorted(seen)] = 1
    table["count"][ids.searchsorted(used)] = counts
    table["masked_drafts"][ids.searchsorted([*masked])] = [*masked.values()]
    return Edits(
        table, settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
    )
