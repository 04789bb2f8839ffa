"""The escape sequences in what programs print for a terminal."""

import re

COLOUR = re.compile(r"(\x1b\[[0-9;:]*m)")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0-B])")


def without_escapes(text: str) -> str:
    """Remove colours, cursor movements, titles and links."""
    return _ESCAPE.sub("", text)
