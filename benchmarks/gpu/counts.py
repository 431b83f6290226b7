"""What can be counted without a GPU: a pass's launches and bytes, and the instructions in the main
loop of each product and attention kernel. It needs `pip install nvidia-cuda-cuobjdump
nvidia-cuda-nvdisasm`, or those two programs on the PATH."""

import argparse
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO
from unittest.mock import patch

import gguf

from benchmarks.gpu.models import MODELS, model_file
from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report
from leadout.backends.native.model import NativeModel
from leadout.backends.native.weights import Weights
from leadout.checkpoints import open_checkpoint
from leadout.kernels import Matrix, open_cpu
from leadout.kernels.cuda.compiler import compile_kernel
from leadout.kernels.cuda.device import GpuDevice
from leadout.kernels.cuda.driver import Card
from leadout.kernels.cuda.executor import GpuPass
from leadout.kernels.cuda.memory import Region
from leadout.kernels.cuda.sources import Kernel
from leadout.kernels.cuda.weights import GpuMatrix

ROWS, PREFILL_ROWS = (1, 8, 16, 32, 512), 512
# The compute capability, the processors, and the kilobytes of shared memory for a block.
CARDS = {
    "A100": (80, 108, 163),
    "4090": (89, 128, 99),
    "H100": (90, 132, 227),
    "5090": (120, 170, 99),
}
TOOLS = os.pathsep.join([*os.get_exec_path(), f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin"])
INSTRUCTION = re.compile(
    r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z0-9]+)(.*?);", re.MULTILINE
)
NOTE = (
    "A loop's count is of one warp's instructions, as written; `a + n × b` has an inner loop of b. "
    "A product of two formats has a loop for each. The last column is for one turn of an integer "
    "product's loop, which takes 256 inputs: the instructions of all warps for each 8 outputs. "
    "Warps that have no rows skip most of theirs."
)


@dataclass
class Hole:
    """Stands in for a tensor's data, and takes no room on the disk."""

    nbytes: int

    def tofile(self, file: BinaryIO) -> None:
        file.seek(self.nbytes - 1, os.SEEK_CUR)
        file.write(b"\0")


def recorded_pass(name: str, small: bool, card: Card) -> GpuPass:
    """It has no driver, and its matrices are never written, read or uploaded."""
    device = GpuDevice("cuda", SimpleNamespace(card=card), open_cpu(1), emulated=True, cap=None)
    write = gguf.GGUFWriter.write_tensor_data

    def write_hole(writer, data) -> None:
        write(writer, Hole(data.nbytes) if data.itemsize == 1 else data)

    def hold(matrix: Matrix) -> GpuMatrix:
        region = Region(None, 0, matrix.nbytes)
        return GpuMatrix(matrix.format, matrix.outputs, matrix.inputs, region)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(gguf.GGUFWriter, "write_tensor_data", write_hole),
        patch.object(Weights, "_fill", lambda *_: None),
        patch.object(device, "hold", hold),
    ):
        return NativeModel(open_checkpoint(model_file(name, small, Path(folder))), device)._decoder


@cache
def disassembled(kernel: Kernel, capability: int) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compile_kernel(kernel, capability))
        command, environment = ["cuobjdump", "-sass", file.name], os.environ | {"PATH": TOOLS}
        return subprocess.check_output(command, env=environment, text=True)


def main_loops(listing: str) -> list[tuple[Counter[str], int]]:
    """Each loop that waits at a barrier and multiplies: its instructions by name, and how many of
    them are in an inner loop that multiplies. A loop is a branch to an earlier address."""
    lines = [(int(at, 16), name, rest) for at, name, rest in INSTRUCTION.findall(listing)]
    names, loops = {at: name for at, name, _ in lines}, {}
    # Rare paths lie after the last exit. They also branch back, but are no loops.
    end = max(at for at, name in names.items() if name == "EXIT")
    for at, name, operands in lines:
        if name == "BRA" and (start := int(operands.split("0x")[-1], 16)) < at < end:
            loops[start] = range(start, at + 1)

    def body(loop: range) -> Counter[str]:
        return Counter(name for at, name in names.items() if at in loop)

    multiplying = [loop for loop in loops.values() if body(loop)["FFMA"]]
    found = []
    for loop in (each for each in multiplying if body(each)["BAR"]):
        inner = (each for each in multiplying if each.start in loop and len(each) < len(loop))
        found.append((body(loop), max((body(each).total() for each in inner), default=0)))
    return found


def describe(kernel: Kernel, capability: int) -> dict[str, str]:
    loops = main_loops(disassembled(kernel, capability))
    sizes = (
        f"{body.total() - inner} + n × {inner}" if inner else body.total() for body, inner in loops
    )
    columns = {"Main loop": sizes}
    columns |= {name: [body[name] for body, _ in loops] for name in ("IMMA", "FFMA", "LDS")}
    columns["For 8 outputs"] = []
    if tile := re.search(r"Tile<(\d+)", kernel.function):
        warps, eights = kernel.threads // 32, 4 * int(tile[1])
        columns["For 8 outputs"] = [b.total() * warps // eights for b, _ in loops if b["IMMA"]]
    return {name: ", ".join(map(str, values)) for name, values in columns.items()}


def count(name: str, recorded: GpuPass, capability: int, report: Report) -> None:
    passes = [recorded.usual_launches(n, 1 if n == PREFILL_ROWS else n) for n in ROWS]
    uses = [Counter(launch.kernel for launch in launches) for launches in passes]
    title, rows = f"Launches at {', '.join(map(str, ROWS))} rows", []
    for kernel in sorted({*chain(*uses)}, key=lambda each: each.function):
        if kernel.file in ("products.cu", "attention.cu"):
            row = {"Kernel": f"`{kernel.function.replace('Format::', '')}`"}
            row[title] = ", ".join(str(each[kernel]) for each in uses)
            rows.append(row | describe(kernel, capability))
    whole = {title: ", ".join(str(len(launches)) for launches in passes)}
    whole["Weights that one row reads"] = f"{recorded.computation.weight_bytes / 1e9:.2f} GB"
    report.table(f"{name}: a pass", [whole])
    report.table(f"{name}: main loops", rows, NOTE)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu.counts",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["8B", "35B-A3B"], help="the shapes")
    add("--card", choices=CARDS, default="H100", help="whose kernels and tiles are counted")
    add("--small", action="store_true", help="toy shapes, to rehearse")
    add("--work", type=Path, default=DEFAULT_WORK, help="for the figures as JSON")
    arguments = parser.parse_args(words)
    if not all(shutil.which(tool, path=TOOLS) for tool in ("cuobjdump", "nvdisasm")):
        raise SystemExit("run `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm` first")
    capability, processors, kilobytes = CARDS[arguments.card]
    card = Card(arguments.card, "", capability, processors, kilobytes << 10)
    report = Report(arguments.work / "gpu_counts.json", vars(arguments))
    for name in arguments.models:
        count(name, recorded_pass(name, arguments.small, card), capability, report)


if __name__ == "__main__":
    main()
