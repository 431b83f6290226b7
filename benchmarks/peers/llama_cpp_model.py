"""llama.cpp's forward pass, without the costs that its Python wrapper adds.

`Llama.generate` with a draft model keeps logits for every prompt token, copies each row and
samples through Python. This asks only for the rows that are needed, and reads them in place.
"""

from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from leadout.kernels import Floats

BATCH_ROWS = 512


class LlamaCppModel:
    def __init__(self, file: Path, threads: int, context: int, flash_attention: bool) -> None:
        self.flash_attention = flash_attention
        self._llama = llama_cpp.Llama(
            str(file),
            n_ctx=max(context, BATCH_ROWS),
            n_batch=BATCH_ROWS,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            no_perf=True,
            verbose=False,
        )
        self.end_token = self._llama.token_eos()
        self.weight_bytes = llama_cpp.llama_model_size(self._llama.model)
        self._vocab_size = self._llama.n_vocab()
        self._cached: list[int] = []

    def clear(self) -> None:
        self._cached = []

    def score(self, tokens: Sequence[int], rows: int = 1) -> Floats:
        """Logits of the last `rows` tokens, valid until the next call. Reuses a cached prefix."""
        first_scored = len(tokens) - rows
        kept, most = 0, min(len(self._cached), first_scored)
        while kept < most and self._cached[kept] == tokens[kept]:
            kept += 1
        context, batch = self._llama._ctx, self._llama._batch
        context.kv_cache_seq_rm(0, kept, -1)
        while kept < len(tokens):
            fits = len(tokens) - kept <= BATCH_ROWS
            end = len(tokens) if fits else min(kept + BATCH_ROWS, first_scored)
            batch.set_batch(tokens[kept:end], kept, logits_all=False)
            for position in range(max(kept, first_scored), end):
                batch.batch.logits[position - kept] = True
            context.decode(batch)
            kept = end
        self._cached = list(tokens)
        return np.ctypeslib.as_array(context.get_logits(), shape=(rows, self._vocab_size))

    def close(self) -> None:
        self._llama.close()
