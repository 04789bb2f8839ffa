"""How the download and model processes write to the host: one JSON object per line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager


def reply(**message: object) -> None:
    print(json.dumps(message), flush=True)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Send any exception as `{"error"}`. The tokenizer and the runtime raise plain `Exception`s."""
    try:
        yield
    except Exception as error:
        reply(error=str(error)[:300] or type(error).__name__)
