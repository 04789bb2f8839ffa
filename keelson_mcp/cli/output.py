"""What a command prints: one JSON document for a program, or plain text for a person.

Much of that text comes from servers and models. None of it is read as markup, and its control
characters are shown as escapes, so it cannot drive the terminal.
"""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

import typer

from keelson_mcp.contract.json import encode, to_text

as_json: ContextVar[bool] = ContextVar("as_json", default=False)
"""Whether `--json` was given."""

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NARROWEST_COLUMN = 20


def plain(text: str) -> str:
    """Text that a terminal only displays."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str = "", *, color: str | None = None, bold: bool = False) -> None:
    """Print a line for a person. Under `--json` it prints nothing."""
    if not as_json.get():
        styled = sys.stdout.isatty() and (color or bold)
        print(typer.style(plain(text), fg=color, bold=bold) if styled else plain(text), flush=True)


def note(text: str) -> None:
    """Print a line that is no part of the command's result, on stderr."""
    print(plain(text), file=sys.stderr, flush=True)


def emit(data: object, render: Callable[[], None] | None = None) -> None:
    """Print a command's result: `{"data": …}` under `--json`, else by `render`, else as indented JSON."""
    if as_json.get():
        print(encode({"data": data}).decode(), flush=True)
    elif render is not None:
        render()
    else:
        say(data if isinstance(data, str) else to_text(data, indent=2))


def emit_error(code: str, message: str, data: object = None) -> None:
    """Print why a command failed. A program gets any `data` too, beside the error."""
    if as_json.get():
        beside = {} if data is None else {"data": data}
        print(encode(beside | {"error": message, "code": code}).decode(), flush=True)
    else:
        note(f"error: {message}")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, a row to a line. On a terminal, the last column is cut to fit."""
    lines = [[header.upper() for header in headers], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)][:-1]
    room = max(shutil.get_terminal_size().columns - sum(widths), _NARROWEST_COLUMN)
    for number, (*cells, last) in enumerate(lines):
        if len(last) > room and sys.stdout.isatty():
            last = last[: room - 1] + "…"
        say(("".join(map(str.ljust, cells, widths)) + last).rstrip(), bold=number == 0)


def _cell(value: object) -> str:
    return "-" if value is None else plain(" ".join(str(value).split()))
