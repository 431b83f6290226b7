"""CTranslate2, which decodes T5 plainly."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import ctranslate2  # type: ignore[import-untyped]
from tokenizers import Tokenizer

from benchmarks.peers.conversion import ctranslate2_folder, model_folder
from benchmarks.peers.race import Answer


class CTranslate2Peer:
    def __init__(self, model: str, compute_type: str, threads: int, work: Path) -> None:
        # Lets Intel MKL pack the weights once, at load.
        os.environ.setdefault("CT2_PACKED_GEMM", "1")
        self._translator = ctranslate2.Translator(
            str(ctranslate2_folder(model, work)), compute_type=compute_type, intra_threads=threads
        )
        self._tokenizer = Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
        self.settings = f"CTranslate2 {ctranslate2.__version__}, {self._translator.compute_type}."

    def write(self, prompt: Sequence[int], max_tokens: int) -> Answer:
        tokens, times = [], []

        def on_token(step: ctranslate2.GenerationStepResult) -> bool:
            times.append(time.perf_counter())
            tokens.append(step.token_id)
            return False

        self._translator.translate_batch(
            [[self._tokenizer.id_to_token(token) for token in prompt]],
            beam_size=1,
            max_decoding_length=max_tokens,
            min_decoding_length=0,
            callback=on_token,
        )
        return Answer(tokens, times[-1] - times[0])
