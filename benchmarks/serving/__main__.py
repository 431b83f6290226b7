"""`leadout serve` under load. The status is 1 if an answer differed or the soak went wrong."""

import argparse
import gc
import sys
from pathlib import Path

from benchmarks.peers.conversion import DEFAULT_WORK
from benchmarks.peers.report import Report, progress
from benchmarks.serving.agent import through_a_working_day
from benchmarks.serving.load import beside_the_library, in_a_crowd
from benchmarks.serving.prefixes import after_a_restart, in_a_conversation
from benchmarks.serving.soak import soak
from leadout.machine import default_threads

PARTS = {
    "library": beside_the_library,
    "clients": in_a_crowd,
    "restart": after_a_restart,
    "conversation": in_a_conversation,
    "agent": through_a_working_day,
    "soak": soak,
}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, help="the folder with spec_bench.jsonl")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="what to measure")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the target")
    add("--draft", default=SMALL_MODEL, help="leadout's")
    add("--requests", type=int, default=4, help="in a run, or one a client if that is more")
    add("--tokens", type=int, default=48, help="the most in an answer")
    add("--longest-prompt", type=int, default=40, help="in tokens, before the chat template")
    add("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="the sizes of the crowd")
    add("--temperature", type=float, default=0.7, help="of every second request in a crowd")
    add("--stored-tokens", type=int, default=4000, help="in the system prompt before a restart")
    add("--agent-model", default="HuggingFaceTB/SmolLM3-3B", help="the conversation's; it thinks")
    add("--agent-template", type=Path, help="in place of that model's own")
    add("--result-tokens", type=int, default=300, help="in each of the conversation's results")
    add("--soak-model", default=SMALL_MODEL, help="the soak's target")
    add("--soak-requests", type=int, default=1000, help="good, bad and abandoned")
    add("--threads", type=int, default=default_threads(), help="for every engine")
    add("--work", type=Path, default=DEFAULT_WORK, help="for converted models")
    add("--json", type=Path, help="or else serving.json in the work folder")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    report = Report(arguments.json or arguments.work / "serving.json", vars(arguments))
    sound = True
    for part in arguments.parts:
        progress(f"{part}: loading")
        sound &= PARTS[part](arguments, report)
        gc.collect()
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
