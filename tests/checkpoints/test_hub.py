"""The real hub client against a local server, in a process that has its own settings."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.gguf_search import pick_quantization
from tests.support.gguf_files import write_gguf
from tests.support.gguf_recent_files import write_recent_gguf
from tests.support.tiny_recent_models import write_gemma4, write_granite

PROGRAM = """
import shutil, sys, types
from leadout.checkpoints import open_checkpoint
from leadout.errors import LeadoutError
try:
    exec(sys.argv[1])
except LeadoutError as error:
    print("refused:", error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.command, self.path.rpartition("/")[2]))
        body = None
        commit = hub.commit
        if "/resolve/" in self.path:
            revision, name = self.path.split("/", 5)[4:]
            commit = commit if revision == "main" else revision
            file = hub.history.get(commit, hub.folder) / name
            body = file.read_bytes() if file.exists() else None
        elif "/tree/" in self.path and hub.can_list:
            files = [
                {"type": "file", "path": f.name, "size": 1, "oid": ""} for f in hub.folder.iterdir()
            ]
            body = json.dumps(files).encode()
        self.send_response(hub.status or (404 if body is None else 200))
        if hub.error_code and (hub.status or body is None):
            self.send_header("X-Error-Code", hub.error_code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wants only the header hangs up
                self.wfile.write(body or b"")

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    status = error_code = None
    can_list = False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests = folder, []
        self.commit, self.history = "c" * 40, {}

    def push(self):
        """Keeps the files as they are under the present commit, and starts a new one."""
        self.history[self.commit] = shutil.copytree(self.folder, self.folder.parent / self.commit)
        self.commit = "d" * 40

    def run(self, code):
        self.requests.clear()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment = inherited | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.folder.parent / "home"),
            "LEADOUT_CACHE": str(self.folder.parent / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", PROGRAM, code]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        (line,) = done.stdout.splitlines()
        return line

    def downloads(self, suffix):
        return [name for verb, name in self.requests if verb == "GET" and name.endswith(suffix)]


@pytest.fixture
def hub(folder):
    with Hub(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_weights_are_sized_first_fetched_on_need_and_then_need_no_network(hub, sharded, weights):
    hub.error_code = "EntryNotFound"
    size = sum(file.stat().st_size for file in sharded.glob("*.safetensors"))
    assert hub.run("print(open_checkpoint('me/tiny').stored_bytes)") == str(size)
    assert not hub.downloads(".safetensors")
    assert "downloads are off" in hub.run("open_checkpoint('me/tiny', download=False)")
    assert not hub.requests

    count = "len(open_checkpoint('me/tiny').tensor_names)"
    assert hub.run(f"print({count})") == str(len(weights))
    assert len(hub.downloads(".safetensors")) == 2
    slow_import = "'huggingface_hub.file_download' in sys.modules"
    assert hub.run(f"print({count}, {slow_import})") == f"{len(weights)} False"
    assert not hub.requests


def test_a_full_disk_is_noticed_before_the_download(hub):
    full = "shutil.disk_usage = lambda _: types.SimpleNamespace(free=50_000)"
    assert "50.0 kB free" in hub.run(f"{full}; open_checkpoint('me/tiny').tensor_names")
    assert not hub.downloads(".safetensors")


def test_pickled_weights_are_not_downloaded(hub, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in hub.run("open_checkpoint('me/tiny')")
    assert not hub.downloads(".bin")


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(403, "GatedRepo", "gated"), (401, "RepoNotFound", "spelling"), (404, None, "spelling")],
)
def test_a_refusal_by_the_hub_is_explained(hub, status, code, cause):
    hub.status, hub.error_code = status, code
    assert cause in hub.run("open_checkpoint('me/tiny')")


def test_no_network_is_explained(hub):
    hub.RequestHandlerClass = lambda *_: None  # hangs up without an answer
    no_waits = "import time; time.sleep = lambda _: None"
    assert "check the network" in hub.run(f"{no_waits}; open_checkpoint('me/tiny')")


@pytest.mark.parametrize(("can_list", "name"), [(True, "odd_f16.gguf"), (False, "Tiny.F16.gguf")])
def test_a_quantization_is_found_with_or_without_a_listing(hub, folder, can_list, name):
    hub.can_list = can_list
    write_gguf(folder, folder / name, "F16")
    write_gguf(folder, folder / "a-BF16.gguf", "BF16")
    code = "print(open_checkpoint('me/Tiny-GGUF:F16').config['hidden_size'])"
    assert hub.run(code) == "32"
    assert hub.downloads(".gguf") == [name]
    assert hub.run(code) == "32"
    assert not hub.requests


def test_a_quantization_that_is_absent_or_too_large_is_not_downloaded(hub, folder):
    hub.can_list = True
    write_gguf(folder, folder / "tiny-Q8_0.gguf", "Q8_0")
    assert "offers ['Q8_0']" in hub.run("open_checkpoint('me/tiny:Q4_K_M')")
    small = "sys.modules['leadout.checkpoints.gguf_search'].available_memory = lambda: 1000"
    assert "only 1.0 kB" in hub.run(f"{small}; open_checkpoint('me/tiny:Q8_0')")
    assert not hub.downloads(".gguf")


def test_a_gguf_is_named_as_ollama_names_it_or_by_its_file(hub, folder):
    (folder / "small").mkdir()
    for name in ("tiny-Q8_0.gguf", "small/odd.gguf"):
        write_gguf(folder, folder / name, "Q8_0")
    names = [
        "me/tiny:small/odd.gguf",
        "hf.co/me/tiny:Q8_0",
        "me/tiny:tiny-Q8_0.gguf",
        "https://huggingface.co/me/tiny:q8_0",
    ]
    files = hub.run(f"print(*(open_checkpoint(name).weight_files[0].name for name in {names}))")
    assert files.split() == ["odd.gguf", *["tiny-Q8_0.gguf"] * 3]


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [("mamba", {}, "'mamba'"), (None, {"tokenizer.ggml.pre": "poro-chat"}, "'poro-chat'")],
)
def test_an_unsupported_gguf_is_refused_from_its_header(hub, folder, architecture, keys, cause):
    def edit(written, tensors):
        written |= keys | {"tokenizer.chat_template": "x" * 3_000_000}  # more than one chunk
        tensors["token_embd.weight"] = np.zeros((40_000, 64))

    model = write_granite(folder.parent / "granite")
    write_recent_gguf(model, folder / "tiny-F32.gguf", edit, architecture)
    assert cause in hub.run("open_checkpoint('me/tiny:F32')")
    assert not [*(folder.parent / "home").rglob("*.gguf")]
    if keys:
        code = "print(open_checkpoint('me/tiny:F32', with_tokenizer=False).config['vocab_size'])"
        assert hub.run(code) == "40000"


def test_a_template_in_its_own_json_file_is_fetched(hub, folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 1 }}"}))
    assert hub.run("print(open_checkpoint('me/tiny').tokenizer().chat_template)") == "{{ 1 }}"


def test_a_download_has_every_template_and_so_the_digest_of_a_clone(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert hub.run("print(open_checkpoint('me/tiny').digest)") == open_checkpoint(folder).digest


def test_a_side_file_is_listed_once_and_never_stands_in_for_its_model(hub, folder):
    hub.can_list = True
    for name in ("tiny-F16.gguf", "tiny-Q8_0.gguf", "mtp-tiny-Q8_0.gguf"):
        write_gguf(folder, folder / name, name[:-5].rpartition("-")[2])
    beside = "from leadout.checkpoints.heads import heads_beside as beside; "
    code = "print(open_checkpoint(*beside(open_checkpoint('me/tiny:F16'), lambda: 1)).path.name)"
    assert hub.run(beside + code) == "mtp-tiny-Q8_0.gguf"
    assert hub.run(beside + code) == "mtp-tiny-Q8_0.gguf"
    assert not hub.requests
    assert hub.run("print(open_checkpoint('me/tiny:Q8_0').path.name)") == "tiny-Q8_0.gguf"


def test_a_side_file_of_a_newer_commit_leaves_the_model_at_its_revision(hub, folder):
    write_gguf(folder, folder / "tiny-F16.gguf", "F16")
    digest = "print(open_checkpoint('me/tiny:F16').digest)"
    first = hub.run(digest)
    hub.push()
    for name in "tiny-F16.gguf", "mtp-tiny.gguf":
        write_gguf(folder, folder / name, "BF16")
    hub.run("print(open_checkpoint('me/tiny:mtp-tiny.gguf').name)")
    main = folder.parent / "home/hub/models--me--tiny/refs/main"
    assert main.read_text() == "c" * 40
    both = f"open_checkpoint('me/tiny:mtp-tiny.gguf'); {digest}"
    assert (hub.run(both), hub.requests) == (first, [])
    main.write_text("d" * 40)  # as any other program that fetches a file would
    assert (hub.run(both), hub.requests) == (first, [])
    update = "import huggingface_hub as hub; hub.hf_hub_download('me/tiny', 'tiny-F16.gguf')"
    assert hub.run(f"{update}; {digest}") != first


def test_a_missing_tokenizer_comes_from_the_commit_of_the_cached_weights(hub, folder):
    digest = "print(open_checkpoint('me/tiny').digest)"
    first = hub.run(digest)
    next((folder.parent / "home").rglob("tokenizer.json")).unlink()
    hub.push()
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_text("{}")
    assert hub.run(digest) == first
    assert not hub.downloads(".safetensors")


def test_a_cached_model_starts_without_a_hub_that_does_not_answer(hub, folder):
    write_recent_gguf(write_gemma4(folder.parent / "gemma"), folder / "tiny-F32.gguf")
    hub.can_list = True
    load = (
        "import leadout.checkpoints.hub as hub, leadout.loading.families as families, leadout; "
        "hub.PROBE_SECONDS = {}; families.GEMMA4_SIZES = {}; "
        "print(leadout.load('me/tiny:F32').draft)"
    ).format
    assert hub.run(load(60, {})) == hub.run(load(60, {})) == "token recycling and lookup"
    assert not hub.requests  # that the repository has no head is remembered
    silent = []  # connections that are held open, and never answered
    hub.process_request = lambda connection, _: silent.append(connection)
    assert hub.run(load(0.2, {64: "tiny"})) == "token recycling and lookup"
    assert len(silent) <= 1
    for connection in silent:
        connection.close()


def test_an_adapter_on_the_hub_is_named_as_one(hub, folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    assert "merge it into its base model" in hub.run("open_checkpoint('me/tiny')")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("Q4_0", "gemma-4-E4B_q4_0-it.gguf"),
        ("Q8_0", "long-name-Q8_0.gguf"),
        ("Q4_K_M", "a-Q4_K_M-imat.gguf"),
        *((absent, None) for absent in ("Q4_K", "F16", "E4B", "4")),
    ],
)
def test_a_quantization_is_found_in_the_middle_of_a_name(wanted, expected):
    stems = "gemma-4-E4B_q4_0-it", "a-Q8_0-x", "long-name-Q8_0", "a-Q4_K_M-imat", "a-BF16-it"
    assert pick_quantization([f"{stem}.gguf" for stem in stems], wanted) == expected
