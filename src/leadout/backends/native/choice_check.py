"""The part of a GPU's self-check that covers its choice of tokens."""

import numpy as np

from leadout.backends.native.resident_logits import ResidentLogits
from leadout.cache.paged import queue_rows, uncached_span
from leadout.cache.tokens import Tokens
from leadout.kernels import Arena, Device, Format, Graph, Matrix
from leadout.logits import GREEDY, Adjustment, HostLogits, Ranking, Truncation
from leadout.sampling.edits import edits_after
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings

CUTS = GREEDY, Truncation(1), Truncation(0.7, 20, 0.8), Truncation(1.5, 0, 0.9, 0.01)
# The drafts are chosen from only this many tokens, since their table stays in the GPU's memory.
FEW_TOKENS = 64


def chooses_as_the_cpu(gpu: Device, size: int) -> bool:
    """With and without penalties, and for drafts that a later pass takes as pending tokens."""
    graph, rows = Graph(gpu), range(len(CUTS))
    values = np.round(np.random.default_rng(0).normal(0, 12, (len(rows), size))).astype("f4") / 4
    resident = queue_rows(graph.finish(graph.scale(graph.given(size), 0.5)), 2 * values)
    logits = ResidentLogits(resident)
    text = Tokens.of(values.argmax(1).tolist())
    settings = Settings(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25)
    sampler = Sampler(settings, TokenRules(), size, 1, 1)
    edits = edits_after(sampler, text)
    assert edits
    adjusted = np.stack([sampler.adjusted(text, row) for row in values])

    for own, is_adjusted in (values, False), (adjusted, True):
        rankings = [Ranking([row], 1, cuts, [row]) for row, cuts in enumerate(CUTS)]
        expected = [each[0][0] for each in HostLogits(own).rank(rankings)]
        for row in rows if is_adjusted else ():
            rankings[row].adjustment = Adjustment(
                edits, [()], lambda _, x: sampler.adjusted(text, x)
            )
        if [each[0][0] for each in logits.rank(rankings)] != expected:
            return False

    assert gpu.pending_tokens
    pending, graph = gpu.pending_tokens(), Graph(gpu)
    few = np.arange(min(size, FEW_TOKENS))
    first = ResidentLogits(resident, ids=few)
    drafts = [tokens[0] for tokens in first.choose([Ranking(rows, 1)], pending)]
    table = Matrix(Arena(packs=False), Format.F32, len(few), 1)
    table.pack(gpu.cpu, Format.F32, few.astype("f4")[:, None].view(np.uint8), 0)
    embeds = graph.finish(graph.embed(gpu.hold(table)))
    assert embeds.run_resident
    embedded = embeds.run_resident([uncached_span(drafts)], pending=pending)[0].fetch()
    ids = pending.fetch()()[0]
    return bool(
        [ids[pending.first - token] for token in drafts]
        == embedded[:, 0].tolist()
        == values[:, few].argmax(1).tolist()
    )
