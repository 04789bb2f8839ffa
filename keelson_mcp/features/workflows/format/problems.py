"""What is wrong with a workflow file, and where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from keelson_mcp.contract.refusal import Refusal

MAX_BYTES = 1024 * 1024
"""The size limit of a workflow file, a command or a script."""
MAX_SHOWN = 100

Keys = tuple[str | int, ...]
"""The path to a value in the file."""


@dataclass(frozen=True)
class Problem:
    file: str
    line: int
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message} {self.fix}".rstrip()


@dataclass(frozen=True)
class FormatFinding:
    """A problem whose line has yet to be looked up."""

    keys: Keys
    message: str
    fix: str = ""
    fatal: bool = True
    match: re.Match[str] | None = None
    """Where the problem is, if it is inside a text."""
    file: str | None = None
    """The command or script that the text is, if it is not in the workflow's own file."""
    spares_stored: bool = False
    """A run that is already stored may have this fault, and must still be able to go on."""


def too_large(file: str) -> Problem:
    return Problem(file, 1, f"The file is over the limit of {MAX_BYTES >> 20} MiB.", "Split it up.")


def invalid(errors: Sequence[Problem]) -> Refusal:
    lines = [str(error) for error in errors[:MAX_SHOWN]]
    if len(errors) > MAX_SHOWN:
        lines.append(f"And {len(errors) - MAX_SHOWN} more.")
    return Refusal("invalid_workflow", "\n".join(lines))
