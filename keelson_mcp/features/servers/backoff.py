"""How long to wait before a server that keeps failing is tried again."""

MAX_BACKOFF_SECONDS = 30


def backoff(failures: int) -> float:
    """The delay after this many failures in a row. There is none after the first."""
    return 0 if failures < 2 else min(0.25 * 2.0 ** min(failures - 1, 10), MAX_BACKOFF_SECONDS)
