import json
import os
from concurrent.futures import ThreadPoolExecutor

import leadout
from tests.support.serving import serving

# Lookup, with each process that drafts leaving its pid in a folder.
SIGNING = """
import os
from pathlib import Path
from leadout.speculation.drafters.lookup import LookupDrafter

class Signing(LookupDrafter):
    def propose(self, queries):
        Path(__file__).with_name(f"{os.getpid()}.pid").touch()
        return super().propose(queries)
"""
SETTINGS = {"max_tokens": 24, "temperature": 0.5}


def test_replicas_equal_one_process_and_drain(cluster, tiny_target, tmp_path):
    (tmp_path / "signing.py").write_text(SIGNING)
    flags = ["--replicas", 2, "--ray-address", cluster.address]
    flags += ["--draft", f"{tmp_path}/signing.py:Signing"]
    llm = leadout.load(tiny_target, None, threads=1)
    with serving(os.path.relpath(tiny_target), *flags, key="secret") as server:

        def ask(seed):
            body = {"prompt": "ab" * 9, "seed": seed, "draft_length": 2, "stats": True}
            (choice,) = server.http.post("/v1/completions", json=body | SETTINGS).json()["choices"]
            return choice

        with ThreadPoolExecutor(8) as pool:
            choices = list(pool.map(ask, range(32)))
        alone = [llm.generate("ab" * 9, seed=seed, **SETTINGS).text for seed in range(32)]
        assert [choice["text"] for choice in choices] == alone
        accepted, drafted = (sum(c["stats"][k] for c in choices) for k in ("accepted", "drafted"))
        assert 0 < accepted < drafted
        assert len(list(tmp_path.glob("*.pid"))) == 2

        assert "script-src" in server.http.get("/").headers["content-security-policy"]
        assert server.http.get("/v1/models", headers={"Authorization": "no"}).status_code == 401
        assert server.http.post("/v1/completions", json={"prompt": {}}).status_code == 400

        body = {"prompt": "a", "stream": True, "min_tokens": 400, "max_tokens": 400}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            server.process.terminate()
            *_, last, done = lines
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
        assert server.process.wait(120) == 0
