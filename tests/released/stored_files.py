"""The commands that made the files in stored/, and their inputs.

Users have such files, so none is ever written anew. `python -m tests.released.stored_files` makes
those that are missing.
"""

import hashlib
import json
import logging
import shutil
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest

from leadout.checkpoints import version1
from leadout.cli import main
from tests.released.golden_models import frozen_seed
from tests.support.dictated import Dictated, tool
from tests.support.gguf_files import write_gguf
from tests.support.reply_shapes import CHAT, HELLO
from tests.support.tiny_models import write_llama
from tests.support.tool_families import QWEN

STORED = Path(__file__).resolve().with_name("stored")
ROWS = [
    {"id": 7, "category": "qa", "prompt": "Où est la pluie?", "reference": "north"},
    {"id": "two", "turns": ["rain", "sun"]},
    {"neither": "a bad row"},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "east"}]},
    {"prompt": "rain in the north, rain in the south"},
]
ROWS_WITH_SETTINGS = [
    {"prompt": "rain", "seed": 9},
    {"id": "c", "prompt": None},
    {"prompt": "rain", "temperature": 0, "max_tokens": 2, "system": "Be brief."},
    {"turns": ["rain", "sun"], "reference": [["north"], "south"]},
]
TEXTS = [
    f"{weather} in the {side}" for weather in ("rain", "sun") for side in ("north", "east", "west")
]
INPUTS = {
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)),
    "own-fields.jsonl": "\n".join(map(json.dumps, ROWS_WITH_SETTINGS)),
    "texts.txt": "\n".join(TEXTS),
    "digits.txt": "1213124",
    "tools.json": '[{"type": "function", "function": {"name": "f"}}]',
    "template.jinja": "{{ mood }}{{ tools | length }}{% for m in messages %}{{ m.content }}{% endfor %}",  # noqa: E501
}
BATCH = "batch rows.jsonl --max-tokens 6 --out OUT"
COMMANDS = {
    "batch.jsonl": f"{BATCH} --model model",
    "batch-gguf.jsonl": f"{BATCH} --model model.gguf --temperature 1 --seed 2",
    "batch-flags.jsonl": f"{BATCH} --model model --weights int8 --system Hi --tools tools.json "
    '--chat-template template.jinja --template-kwargs {"mood":"calm"} --stop zz --logprobs 1 '
    '--json-schema {"type":"string","maxLength":9} --logit-bias 70=1.5 --temperature 0.8 --seed 1',
    # Under this rule the drafting options are part of the job too.
    "batch-rejection.jsonl": f"{BATCH} --model model --rule rejection --temperature 1 --seed 3 "
    "--draft lookup --draft-length 2",
    # In format 1, which read no settings from rows and gave them all one seed.
    "batch-own-fields.jsonl": "batch own-fields.jsonl --max-tokens 6 --out OUT --model model "
    "--temperature 1 --seed 4 --ignore-eos",
    # From when cuda meant torch. It was recorded with the CPU standing in for the GPU.
    "begun-on-cuda.jsonl": f"{BATCH} --model model --device cuda",
    # In format 2. A digest covers a model's bytes, so this model is stored too.
    "batch-receipts.jsonl": "batch own-fields.jsonl --max-tokens 6 --out OUT --model stored.gguf "
    "--temperature 0.9 --top-p 0.95 --seed 4 --stop zz --logit-bias 70=-inf --logprobs 1 --receipt",
    "bench.json": "bench --model model --draft model --prompts rows.jsonl --limit 1 --max-tokens 8 "
    "--draft-length 2 --json OUT",
    "table.ngram": "train ngram --model model --text digits.txt --order 3 --out OUT",
    "head": "train head --model model --prompts texts.txt --raw --max-tokens 8 --minutes 600 "
    "--out OUT",
}
COMMANDS["head-interrupted"] = COMMANDS["head"]


def write_inputs(folder):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    write_gguf(write_llama(folder / "model", seed=frozen_seed(), **shape), folder / "model.gguf")
    if not (STORED / "model.gguf").exists():
        shutil.copy(folder / "model.gguf", STORED)
    (folder / "stored.gguf").symlink_to(STORED / "model.gguf")
    for name, text in INPUTS.items():
        (folder / name).write_text(text, "utf-8")


@contextmanager
def inputs_as_recorded(folder):
    """Version 1 of a job's hash covers the path and time of the weights, which differ in every
    test run. So the fingerprint is checked against the released formula,
    and then replaced by a constant."""
    real = version1.fingerprint

    def fingerprint(checkpoint):
        files = [(path.resolve(), path.stat()) for path in checkpoint.weight_files]
        states = [(str(path), status.st_size, status.st_mtime_ns) for path, status in files]
        assert real(checkpoint) == hashlib.sha256(repr(states).encode()).hexdigest()[:32]
        return "recorded"

    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(version1, "fingerprint", fingerprint)
        patch.setattr("leadout.kernels.bandwidth.PROBE_BYTES", 1)
        yield


def run(name, out):
    """The exit status of the command that makes this file."""
    words = [str(out) if word == "OUT" else word for word in COMMANDS[name].split()]
    return main(words if "ngram" in words else [*words, "--threads", "1"])


def _interrupt_training(record):
    if "tokens trained on" in record.msg and record.args[1] != "0":
        raise KeyboardInterrupt
    return True


def _record_reply(path):
    """A reply of the server with a tool call and its receipt."""
    city = {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
    body = {
        "messages": HELLO,
        "tools": [tool("weather", city | {"type": "object", "additionalProperties": False})],
        **{"tool_choice": "required", "parallel_tool_calls": False, "seed": 1, "receipt": True},
    }
    with Dictated(STORED / "model.gguf", QWEN.template).http as http:
        path.write_text(http.post(CHAT, json=body).raise_for_status().text + "\n", "utf-8")


def record_missing():
    with tempfile.TemporaryDirectory() as folder, inputs_as_recorded(folder):
        write_inputs(Path(folder))
        for name in COMMANDS:
            if not (STORED / name).exists():
                if name == "head-interrupted":
                    logging.getLogger("leadout").addFilter(_interrupt_training)
                run(name, STORED / name)
                logging.getLogger("leadout").removeFilter(_interrupt_training)
    if not (STORED / "reply.json").exists():
        _record_reply(STORED / "reply.json")
    shutil.rmtree(STORED / "head/training", ignore_errors=True)


if __name__ == "__main__":
    record_missing()
