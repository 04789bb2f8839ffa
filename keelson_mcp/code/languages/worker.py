"""The main loop of a worker process. It answers jobs from stdin until that closes."""

import os
import pickle
import resource
import signal
from contextlib import suppress

from keelson_mcp.contract.refusal import Refusal

MEMORY_BYTES = 2 << 30
LENGTH_BYTES = 4
"""Each answer follows its length."""
_WAIT_PER_CPU_SECOND = 6


def serve() -> None:
    for limit, most in (resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(limit, (most, most))
    jobs, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not be read as an answer.
    while jobs.peek(1):
        function, calls, seconds = pickle.load(jobs)
        for arguments in calls:
            _limit(seconds)
            try:
                answer = pickle.dumps(function(*arguments))
            except Exception as error:
                answer = pickle.dumps(_refusal(error))
            _limit(0)
            answers.write(len(answer).to_bytes(LENGTH_BYTES) + answer)
            answers.flush()


def failed(how: str) -> Refusal:
    return Refusal("parser_failed", f"The parser {how}.", "Read the file as text.")


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, RecursionError | MemoryError):
        return failed("met nesting too deep, or ran out of memory")
    return error if isinstance(error, Refusal) else failed(f"failed with {type(error).__name__}: {error}")


def _limit(seconds: float) -> None:
    """These signals kill the process even inside C code. A CPU-time limit is fair on a busy machine."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * _WAIT_PER_CPU_SECOND)


if __name__ == "__main__":
    serve()
