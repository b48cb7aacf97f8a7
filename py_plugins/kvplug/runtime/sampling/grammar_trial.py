"""A program that compiles one grammar on trial, within limits of time, memory and stack.

llguidance's own limits miss some short inputs: a chain of a few thousand references overflows its stack, which ends the
process, and others take minutes. So a grammar is compiled in the caller's process only after it has survived here.

It reads a format and a source, and writes the grammar in llguidance's form or an error, all as JSON. To start quickly,
it imports nothing of kvplug's.
"""

import json
import resource
import sys
import threading
from contextlib import suppress

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30
STACK_BYTES = 1 << 20  # well below that of the thread that will compile it for use


def _compile() -> None:
    from llguidance import LLMatcher, LLTokenizer, grammar_from

    try:
        grammar = grammar_from(*json.load(sys.stdin))
    except ValueError as error:
        json.dump({"error": str(error)}, sys.stdout)
        return
    # Their errors are not read, since they may only mean that the model's tokens are unknown here.
    LLMatcher.validate_grammar(grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    json.dump({"grammar": grammar}, sys.stdout)


def main() -> None:
    limits = {resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_DATA: MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile).start()


if __name__ == "__main__":
    main()
