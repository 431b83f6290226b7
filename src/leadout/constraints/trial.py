"""Compiles a grammar in a child process first, with limits on time and memory.

llguidance limits most of its work, but a long chain of rules overflows its stack, and a schema
with thousands of optional properties takes minutes. Only a process can be ended safely.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading

CPU_SECONDS = 3
WALL_SECONDS = 60  # only for a child that is stuck without using the processor
MEMORY_BYTES = 2**30
STACK_BYTES = 2**20  # well under that of the threads that will compile it in earnest


def survives(grammar: str) -> bool:
    """Whether compiling ends in good time, be it with a grammar or with an error."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-S", __file__, str(CPU_SECONDS)],
            input=grammar.encode(),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            timeout=WALL_SECONDS,
            check=False,
            start_new_session=True,  # Ctrl-C is for the parent
        )
    except subprocess.TimeoutExpired:
        return False
    if not child.stdout.startswith(b"started"):
        raise OSError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return child.returncode == 0


def main(cpu_seconds: float) -> None:
    from llguidance import LLMatcher

    print("started", flush=True)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # macOS refuses to limit memory
            resource.setrlimit(limit, (most, most))
    # The default action ends the process even inside one long call into Rust.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    threading.stack_size(STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()
    threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()


if __name__ == "__main__":
    main(float(sys.argv[1]))
