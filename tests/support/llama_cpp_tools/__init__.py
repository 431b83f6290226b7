"""llama.cpp's converter, quantizer, tokenizer and forward pass, from a built checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


class LlamaCpp:
    def __init__(self, checkout: Path, scratch: Path):
        self.checkout, self._probe = checkout, scratch / "probe"
        libraries = checkout / "build/bin"
        includes = (f"-I{checkout / folder}" for folder in ("include", "ggml/include"))
        linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"
        compiler = os.environ.get("CXX", "c++")
        _run(compiler, "-std=c++17", *includes, HERE / "probe.cpp", *linking, "-o", self._probe)

    def convert(self, jobs):
        """`jobs` maps each file to write to its folder, and then any flags of the converter."""
        lists = [[*map(str, job), "--outtype=f32", f"--outfile={out}"] for out, job in jobs.items()]
        _run(sys.executable, HERE / "convert.py", self.checkout, json.dumps(lists))

    def quantize(self, file: Path, mix: str) -> Path:
        out = file.with_stem(f"{file.stem}-{mix}")
        _run(self.checkout / "build/bin/llama-quantize", "--allow-requantize", file, out, mix, "1")
        return out

    def logits(self, file: Path, tokens):
        output = _run(self._probe, "logits", file, stdin=" ".join(map(str, tokens)))
        return np.frombuffer(output, np.float32).reshape(len(tokens), -1)

    def tokenize(self, file: Path, texts):
        output = _run(self._probe, "tokenize", file, stdin="".join(f"{text}\0" for text in texts))
        return [[*map(int, line.split())] for line in output.splitlines()]


def _run(*command, stdin=""):
    done = subprocess.run(command, input=stdin.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout
