"""A script that compiles a grammar in the sandbox first, in case that crashes or hangs.

llguidance limits most of its work, but a long chain of rules overflows its stack, and a schema with
thousands of optional properties takes minutes.
"""

import threading

from llguidance import LLMatcher

STACK_BYTES = 2**20  # well below that of the threads that will compile the grammar for use


def answer(grammar: bytes) -> None:
    """Only finishing matters. The caller finds a grammar's errors when it compiles it again."""
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=LLMatcher.validate_grammar, args=[grammar.decode()])
    thread.start()
    thread.join()
