"""Prints a command's output: one JSON document for a program, or plain text for a person.

Much of the text comes from servers and models. It is never read as markup, and its control characters are
escaped, so it cannot control the terminal.
"""

import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import datetime

import typer

from keelson_mcp.contract.json import encode

as_json: ContextVar[bool] = ContextVar("as_json", default=False)
"""Whether `--json` was given."""

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NARROWEST_COLUMN = 20


def plain(text: str) -> str:
    """Escape the characters that a terminal would act on."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "", *, color: str | None = None, bold: bool = False) -> None:
    """Print a line for a person. Under `--json` it prints nothing."""
    if not as_json.get():
        styled = sys.stdout.isatty() and (color or bold)
        print(typer.style(plain(text), fg=color, bold=bold) if styled else plain(text), flush=True)


def note(text: str) -> None:
    """Print a line that is not part of the command's result, on stderr."""
    print(plain(text), file=sys.stderr, flush=True)


def emit(data: object, text: str | Callable[[], None]) -> None:
    """Print a command's result: `data` under `--json`, otherwise `text`, or a function that prints it."""
    if as_json.get():
        print(encode({"data": data}).decode(), flush=True)
    elif isinstance(text, str):
        say(text)
    else:
        text()


def emit_error(code: str, message: str, data: object = None) -> None:
    """Print why a command failed. Under `--json`, any `data` is included next to the error."""
    if as_json.get():
        extra = {} if data is None else {"data": data}
        print(encode(extra | {"error": message, "code": code}).decode(), flush=True)
    else:
        note(f"error: {message}")


def table(headers: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str = "") -> None:
    """Print aligned columns, one row per line. On a terminal, the last column is cut to fit."""
    if if_empty and not rows:
        say(if_empty)
        return
    lines = [[header.upper() for header in headers], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)][:-1]
    width_left = max(shutil.get_terminal_size().columns - sum(widths), _NARROWEST_COLUMN)
    for number, (*cells, last) in enumerate(lines):
        if len(last) > width_left and sys.stdout.isatty():
            last = last[: width_left - 1] + "…"
        say(("".join(map(str.ljust, cells, widths)) + last).rstrip(), bold=number == 0)


def local_time(moment: str | float, format: str = "%Y-%m-%d %H:%M") -> str:
    """Format an ISO 8601 time or a Unix timestamp in the local time zone."""
    parsed = datetime.fromisoformat(moment) if isinstance(moment, str) else datetime.fromtimestamp(moment)
    return parsed.astimezone().strftime(format)


def _cell(value: object) -> str:
    return "-" if value is None else plain(" ".join(str(value).split()))
