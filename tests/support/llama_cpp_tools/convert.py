"""Runs llama.cpp's converter once for each list of arguments, paying for its imports only once.

Usage: convert.py CHECKOUT JSON. The converter knows tokenizers by a hash, and the tiny models' is
not among them, so it is told that theirs is GPT-2's kind. Nothing else is changed.
"""

import json
import runpy
import sys

checkout, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:1] = [checkout, f"{checkout}/gguf-py"]

from conversion import base, gemma  # noqa: E402 - found through the path above

base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
for arguments in jobs:
    sys.argv[1:] = arguments
    runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")
