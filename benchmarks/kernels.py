"""The matrix kernels against the machine's limits: its read bandwidth and its multipliers."""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType

import gguf
import numpy as np

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report
from leadout.backends.native.model import NativeModel
from leadout.bench.costs import pass_costs
from leadout.cache.paged import run_rows
from leadout.checkpoints import open_checkpoint
from leadout.kernels import Arena, Cpu, Format, Graph, Linear, Matrix, Norm, open_cpu
from leadout.kernels.bandwidth import read_bandwidth
from leadout.machine import default_threads
from tests.support.gguf_files import write_random_gguf
from tests.support.tiny_models import write_llama

FORMATS = ("BF16", "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_0", "IQ4_XS", "MXFP4", "Q3_K", "Q2_K")
LLAMA_3_8B = MappingProxyType(
    {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128256,
        "tie_word_embeddings": False,
    }
)
# The outputs of the matrices that share one round of the threads, and their inputs.
ROUNDS = MappingProxyType(
    {
        "8B: query, key and value": ([4096, 1024, 1024], 4096),
        "8B: gate and up": ([14336] * 2, 4096),
        "8B: down": ([4096], 14336),
        "1.7B: attention's output": ([2048], 2048),
        "Granite MoE: gate and up of 8 experts": ([512] * 16, 1024),
        "135M: down": ([576], 1536),
    }
)


def best_seconds(job: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    return min(seconds() for _ in range(repeats))


def multiply_peak(cpu: Cpu, integer: bool) -> float:
    """Multiply-adds per second on all threads, with every operand in a register."""
    job = partial(cpu.multiply_in_registers, integer)
    return job() / best_seconds(job, 20)


def random_matrices(cpu: Cpu, name: str, side: int, total_bytes: int) -> list[Matrix]:
    """Square matrices that take about `total_bytes`, and at least two."""
    shape = gguf.quant_shape_to_byte_shape((side, side), gguf.GGMLQuantizationType[name])
    lowest = 0x78 if name == "MXFP4" else 0x38  # as an exponent, such a byte is moderate
    rows = np.random.default_rng(0).integers(lowest, lowest + 4, shape, np.uint8)
    arena, count = Arena(), max(total_bytes // rows.nbytes, 2)
    matrices = [Matrix(arena, Format[name], side, side) for _ in range(count)]
    matrices[0].pack(cpu, Format[name], rows)
    for matrix in matrices[1:]:
        matrix.view()[:] = matrices[0].view()
    return matrices


def product_seconds(cpu: Cpu, matrices: Sequence[Matrix], rows: int) -> float:
    """For one matrix of a chain, with the norm and the rounding of activations that precede it."""
    graph, side = Graph(cpu), matrices[0].inputs
    x, norm = graph.given(side), Norm([1.0] * side, 1e-5)
    for matrix in matrices:
        (x,) = graph.multiply(graph.normalize(x, norm), Linear(matrix))
    job = partial(run_rows, graph.finish(x), [0] * rows, np.ones((rows, side), np.float32))
    return best_seconds(job, 2) / len(matrices)  # the first run also touches its workspace


def products(arguments: argparse.Namespace, report: Report) -> None:
    cpu, side = open_cpu(arguments.threads), arguments.side
    bandwidths, peaks = [], {False: 0.0, True: 0.0}
    rates: dict[str, dict[int, tuple[float, float]]] = {}  # bytes and multiply-adds a second
    # A shared host can halve a core's speed for seconds. So each round visits every cell, and a
    # slow spell cannot spoil all the timings of one.
    for _, name in itertools.product(range(arguments.repeats), arguments.formats):
        if name in arguments.formats[::4]:  # the probe takes seconds
            bandwidths.append(read_bandwidth(cpu))
        peaks = {kind: max(peak, multiply_peak(cpu, kind)) for kind, peak in peaks.items()}
        matrices = random_matrices(cpu, name, side, arguments.megabytes << 20)
        best = rates.setdefault(name, dict.fromkeys(arguments.rows, (0.0, 0.0)))
        for rows in arguments.rows:
            # Many rows are bound by arithmetic, so fewer matrices do.
            chain = matrices[: max(len(matrices) * 16 // rows, 2)]
            seconds = product_seconds(cpu, chain, rows)
            timed = matrices[0].nbytes / seconds, rows * side * side / seconds
            best[rows] = max(best[rows], timed)
        del matrices, chain
    bandwidth = statistics.median(bandwidths)
    table = [
        {"Format": name}
        | {
            f"{rows} row{'s' * (rows > 1)}": f"{read / bandwidth:.0%} / "
            f"{multiplied / peaks[name != 'BF16']:.0%}"
            for rows, (read, multiplied) in by_rows.items()
        }
        for name, by_rows in rates.items()
    ]
    report.table(
        "Share of the read bandwidth / of the multipliers' peak",
        table,
        f"{cpu.instruction_set}, {cpu.threads} threads, matrices of {side} by {side}, the best of "
        f"{arguments.repeats} rounds. The limits are {bandwidth / 1e9:.1f} GB/s, and "
        f"{peaks[True] / 1e9:.0f} billion multiply-adds a second in bytes or "
        f"{peaks[False] / 1e9:.0f} billion in floats.",
    )


def shape8b(arguments: argparse.Namespace, report: Report) -> None:
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        file, source = Path(folder) / "random.gguf", write_llama(Path(folder) / "source")
        write_random_gguf(source, file, "Q4_K_M", num_hidden_layers=arguments.layers, **LLAMA_3_8B)
        with file.open("rb") as written:
            os.fsync(written.fileno())  # or the disk would be written while passes are timed
        model = NativeModel(open_checkpoint(file), open_cpu(arguments.threads))
    costs = pass_costs(model, (2, 4, 8, 16), context=32, rounds=arguments.repeats)
    report.table(
        f"A pass of random weights shaped like Llama 3 8B ({arguments.layers} layers), Q4_K_M",
        [
            {"Rows": rows, "ms": f"{1e3 * seconds:.0f}", "Over one": f"{seconds / costs[1]:.2f}"}
            for rows, seconds in costs.items()
        ],
        f"Medians. One row reads {model.pass_bytes / costs[1] / 1e9:.1f} GB/s.",
    )


def split(_: argparse.Namespace, report: Report) -> None:
    table, arena = [], Arena()
    for name, (outputs, inputs) in ROUNDS.items():
        tasks = sum(Matrix(arena, Format.Q4_K, count, inputs).tasks(1) for count in outputs)
        shares = {
            f"{threads} threads": f"{tasks / threads / math.ceil(tasks / threads):.0%}"
            for threads in (8, 16, 64)
        }
        table.append({"Product": name, "Tasks": tasks} | shares)
    report.table(
        "The share of the threads' time that has work, for one row in Q4_K",
        table,
        "Counted, not measured: the tasks over the threads, over the most that one thread does.",
    )


PARTS = MappingProxyType({part.__name__: part for part in (products, shape8b, split)})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=[*PARTS], help="what to measure")
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="for products")
    add("--rows", nargs="+", type=int, default=[1, 4, 8, 16, 512], help="for products")
    add("--side", type=int, default=4096, help="of each matrix; a multiple of 256")
    add("--megabytes", type=int, default=1024, help="of matrices, far more than the caches hold")
    add("--layers", type=int, default=32, help="for shape8b; 32 need 5 GB of disk and of memory")
    add("--repeats", type=int, default=5, help="rounds of timings")
    add("--threads", type=int, default=default_threads(), help="for every part")
    add("--work", type=Path, default=DEFAULT_WORK, help="for temporary models")
    add("--json", type=Path, help="or else kernels.json in the work folder")
    arguments = parser.parse_args(argv)
    arguments.work.mkdir(parents=True, exist_ok=True)
    report = Report(arguments.json or arguments.work / "kernels.json", vars(arguments))
    for name in arguments.parts:
        PARTS[name](arguments, report)


if __name__ == "__main__":
    main()
