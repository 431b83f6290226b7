"""benchmarks/cache_formats.py runs, on a tiny model."""

from benchmarks.cache_formats import main
from tests.support.tiny_models import write_gemma3


def cells(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]


def test_it_gives_the_memory_the_speeds_and_the_divergence(tmp_path, capsys):
    model = str(write_gemma3(tmp_path / "model", head_dim=128, sliding_window=40))
    (text := tmp_path / "text").write_text("The rain in Spain stays mainly in the plain. " * 40)
    words = [model, str(text), "--tokens", "160", "--threads", "1"]
    main(words)
    memory, *speeds = cells(capsys)
    assert (memory[-1], len(speeds)) == ("0.52×", 3)

    main([*words, "--divergence"])
    f32, q8 = (float(row[1].split()[0]) for row in cells(capsys))
    assert f32 < q8 < 0.01
