"""Interacts with the user at the terminal: confirmations, hidden input, and whether a browser can open."""

import os
import sys
import termios

from keelson_mcp.contract.refusal import Refusal

# A terminal drops what is typed past this many bytes, the line end included.
_LONGEST_LINE = 1024 if sys.platform == "darwin" else 4096


def confirm(question: str, *, undone: str, remedy: str) -> None:
    """Raise `Refusal` unless the user agrees. `undone` starts its message, as in "Nothing was written"."""
    if not sys.stdin.isatty():
        raise Refusal("not_confirmed", f"{undone}, because there is no terminal to ask on.", remedy)
    if not agrees(question):
        raise Refusal("not_confirmed", f"{undone}.")


def agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def has_display() -> bool:
    """Whether a graphical browser can open. Otherwise Python starts a text browser in this terminal."""
    return sys.platform == "darwin" or bool(os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"})


def read_secret(name: str) -> bytes:
    """Read a secret from a hidden prompt, or from piped input."""
    from keelson_mcp.vault.vault import MAX_VALUE_BYTES

    # Twice the limit is enough to tell that a value is too long, even if the input never ends.
    return _read_hidden(name) if sys.stdin.isatty() else sys.stdin.buffer.read(2 * MAX_VALUE_BYTES)


def _read_hidden(name: str) -> bytes:
    """Read one line without echo. `getpass` would silently truncate a long or multi-line paste."""
    terminal = sys.stdin.fileno()
    shown, hidden = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
    hidden[3] &= ~termios.ECHO
    try:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, hidden)
        print(f"Value for {name} (hidden): ", end="", file=sys.stderr, flush=True)
        line = os.read(terminal, _LONGEST_LINE)
        # Read the rest of a paste, until 0.1 s passes without input. Otherwise the shell would run it.
        hidden[3] &= ~termios.ICANON
        hidden[6][termios.VMIN], hidden[6][termios.VTIME] = 0, 1
        termios.tcsetattr(terminal, termios.TCSANOW, hidden)
        rest = b"".join(iter(lambda: os.read(terminal, _LONGEST_LINE), b""))
    finally:
        termios.tcsetattr(terminal, termios.TCSAFLUSH, shown)
        print(file=sys.stderr)
    if rest.strip() or len(line) >= _LONGEST_LINE:
        raise Refusal(
            "bad_arguments",
            f"The prompt takes one line of under {_LONGEST_LINE - 1} bytes, so nothing was stored.",
            f"Pipe the value in: `keelson-mcp secret set {name} < FILE`.",
        )
    return line
