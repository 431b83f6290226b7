import json

from benchmarks import gpu


def test_the_gpu_benchmark_runs_on_tiny_shapes(tmp_path):
    flags = "--tiny --device cpu --rows 2 --drafts 2 --context 8 --steps 2 --json"
    gpu.main([*flags.split(), str(file := tmp_path / "gpu.json")])
    figures = json.loads(file.read_text())
    passes, steps = (figures[f"Milliseconds for a {part}"]["rows"] for part in ("pass", "step"))
    assert [row["Rows"] for row in passes] == [1, 2, 3, 1]
    assert [row["Loop"] for row in steps] == ["leadout", "transformers"] * 4
