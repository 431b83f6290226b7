"""The tiny models whose output is pinned: every native architecture and every weight format.

A case never changes once it is released. `python -m tests.released.golden_models` records the
cases that have no file in golden/ yet, and leaves the others alone.
"""

import hashlib
import json
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import leadout
from tests.support import tiny_models
from tests.support.gguf_files import write_gguf
from tests.support.tiny_recent_models import RECENT

GOLDEN = Path(__file__).with_name("golden")
PROMPT = [3 + 37 * n * n % 297 for n in range(45)]  # longer than a cache page and every window
RUNS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 7},
}
WINDOW = {"sliding_window": 20}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3["original_max_position_embeddings"] = 32

ARCHITECTURES = {
    "llama": tiny_models.write_llama,
    "llama-biased": partial(
        tiny_models.write_llama, attention_bias=True, mlp_bias=True, rope_scaling=LLAMA3
    ),
    "mistral": partial(tiny_models.write_mistral, **WINDOW),
    "qwen2": partial(
        tiny_models.write_qwen2, use_sliding_window=True, max_window_layers=1, **WINDOW
    ),
    "qwen3": partial(tiny_models.write_qwen3, rope_scaling=YARN),
    "gemma3": partial(tiny_models.write_gemma3, final_logit_softcapping=5.0, **WINDOW),
    "gemma3-multimodal": partial(tiny_models.write_multimodal_gemma3, **WINDOW),
    "gpt2": tiny_models.write_gpt2,
    "t5": tiny_models.write_t5,
    "t5-relu": partial(tiny_models.write_t5, feed_forward_proj="relu", tie_word_embeddings=True),
    **{name: write for name, write in RECENT.items() if name != "gpt_oss_mxfp4"},
}
# Each is the type of the stored weights, and the options that the model is loaded with.
FORMATS = {
    "f32": ("F32", {"cache": "f32"}),
    "f16": ("F16", {}),
    "bf16": ("BF16", {}),
    "int8": ("BF16", {"weights": "int8"}),
    "int4": ("BF16", {"weights": "int4"}),
}
# By the offset of each f16 factor in a block, a value that gives weights of about unit size.
GGUF_FACTORS = {
    "Q8_0": {0: 1 / 74},
    "Q4_0": {0: 1 / 4.6},
    "Q5_0": {0: 1 / 9.2},
    "Q4_1": {0: 1 / 4.6, 2: -7.5 / 4.6},
    "Q5_1": {0: 1 / 9.2, 2: -15.5 / 9.2},
    "Q4_K": {0: 1 / 260, 2: 7.5 / 260},
    "Q5_K": {0: 1 / 530, 2: 15.5 / 530},
    "Q6_K": {208: 1 / 1370},
    "Q3_K": {108: 1 / 43},
    "Q2_K": {80: 1 / 14, 82: 1.5 / 14},
    "IQ4_NL": {0: 1 / 68},
    "IQ4_XS": {0: 1 / 1260},
    "MXFP4": {},
    "IQ2_XS": {0: 1 / 56},  # these two are converted, to four bits and to five
    "IQ3_S": {0: 1 / 140},
}


def frozen_seed():
    return np.random.RandomState(2022)


def _safetensors(write, stored, options, folder):
    return write(folder / "model", seed=frozen_seed(), dtype=stored), options


def _gguf(tensor_type, folder):
    """The blocks are random bytes, so that no version of a quantizer has a say in them."""
    random = frozen_seed()

    def random_blocks(values, kind):
        if kind.name != tensor_type:
            return gguf.quants.quantize(values, kind)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.randint(256, size=(values.size // weights, size)).astype(np.uint8)
        for offset, factor in GGUF_FACTORS[tensor_type].items():
            factors = random.uniform(0.5, 1.5, (len(blocks), 1)) * factor / 16
            blocks[:, offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
        if tensor_type == "MXFP4":
            blocks[:, 0] = 121 + blocks[:, 0] % 2  # its scale is an exponent
        return blocks.reshape(len(values), -1)

    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    source = tiny_models.write_llama(folder / "model", seed=random, **shape)
    write_gguf(source, folder / "model.gguf", tensor_type, random_blocks)
    return folder / "model.gguf", {}


# By the name of its file in golden/, and then by format: a function that writes the model into a
# folder, and returns its path and the options to load it with.
CASES = {
    **{
        name: {key: partial(_safetensors, write, *how) for key, how in FORMATS.items()}
        for name, write in ARCHITECTURES.items()
    },
    **{f"gguf-{kind}": {kind: partial(_gguf, kind)} for kind in GGUF_FACTORS},
    "cache-q8": {
        name: partial(_safetensors, ARCHITECTURES[name], "BF16", {"cache": "q8"})
        for name in ("llama", "gemma3", "gemma4", "gpt_oss", "qwen3_5", "t5")
    },
}


def bits_of(completion):
    """The token ids, and a digest of every token's log-probability at every position."""
    rows = [sorted(entry.top) for entry in completion.logprobs]
    logprobs = np.array([[value for _, value in row] for row in rows], "<f4")
    digest = hashlib.sha256(logprobs.tobytes()).hexdigest()[:16]
    return f"{digest} {' '.join(map(str, completion.token_ids))}"


def generate(llm, run, **settings):
    return llm.generate(PROMPT, min_tokens=16, max_tokens=16, logprobs=300, **RUNS[run], **settings)


def recorded(name):
    return json.loads((GOLDEN / f"{name}.json").read_text("utf-8"))


def record_missing():
    for name, formats in CASES.items():
        if (path := GOLDEN / f"{name}.json").exists():
            continue
        bits = {}
        for key, write in formats.items():
            with tempfile.TemporaryDirectory() as folder:
                model, options = write(Path(folder))
                llm = leadout.load(model, None, threads=1, **options)
                bits[key] = {run: bits_of(generate(llm, run)) for run in RUNS}
        path.write_text(json.dumps(bits, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    record_missing()
