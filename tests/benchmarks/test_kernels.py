import json
import re

from benchmarks import kernels


def test_the_kernel_benchmark_runs_on_tiny_matrices(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "read_bandwidth", lambda cpu: 1e10)
    flags = "--parts products split --side 256 --megabytes 0 --rows 1 40 --threads 1 --repeats 2"
    kernels.main([*flags.split(), "--work", str(tmp_path)])
    _, products, split = json.loads((tmp_path / "kernels.json").read_text()).values()
    assert [row["Format"] for row in products["rows"]] == list(kernels.FORMATS)
    assert all(re.fullmatch(r"\d+% / \d+%", row["40 rows"]) for row in products["rows"])
    by_product = {row["Product"]: (row["Tasks"], row["64 threads"]) for row in split["rows"]}
    assert by_product["8B: down"] == (128, "100%")
    assert by_product["135M: down"] == (18, "28%")
