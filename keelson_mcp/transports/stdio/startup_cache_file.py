"""The name and format of a startup cache file. Standard library only.

The host writes the file, and the shim answers from it while a host boots. Each line is `STYLE METHOD RESULT`,
so the shim can pass a result on byte for byte, without parsing it.
"""

import os

from keelson_mcp.transports.stdio.selection import EVERYTHING, Selection
from keelson_mcp.version import VERSION

FOLDER = "openings"
_PROJECT_FILES = (".git", ".keelson/config.toml")
"""They say which repository a linked worktree belongs to, and what the project's policies are."""
_PROJECT_FILE_BYTES = 1024 * 1024

CachedResults = dict[tuple[str, str], bytes]
"""Encoded results, by protocol style (`handshake` or `stateless`) and method."""


def checkout_of(folder: str | None) -> str | None:
    """The top of the working tree that holds the folder, else the folder."""
    above = folder
    while above and not os.path.lexists(os.path.join(above, ".git")):
        above = None if above == "/" else os.path.dirname(above)
    return above or folder


def path_of(home: str, config_digest: str, checkout: str | None, selection: Selection) -> str:
    project = [_read_project_file(os.path.join(checkout, name)) for name in _PROJECT_FILES if checkout]
    key = (VERSION, config_digest, checkout, *project, *selection)
    return os.path.join(home, FOLDER, _digest(ascii(key).encode()))


def dump(results: CachedResults) -> bytes:
    return b"".join(
        f"{style} {method} ".encode() + result + b"\n" for (style, method), result in results.items()
    )


def load(home: str, folder: str | None, selection: Selection = EVERYTHING) -> CachedResults:
    """The results saved for the current config. Empty if the file is missing or incomplete.

    With no folder, they are the results for a client in no project, which all projects have in common.
    """
    try:
        digest = _digest(_read(os.path.join(home, "config.toml")))
        *lines, rest = _read(path_of(home, digest, checkout_of(folder), selection)).split(b"\n")
        rows = [line.split(b" ", 2) for line in lines]
        return {} if rest else {(style.decode(), method.decode()): result for style, method, result in rows}
    except (OSError, ValueError):
        return {}


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""


def _read_project_file(path: str) -> bytes:
    """Empty for anything but a regular file that can be read. A pipe would block."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(_PROJECT_FILE_BYTES)


def _digest(data: bytes) -> str:
    from hashlib import sha256  # It loads OpenSSL, which a shim that finds a running host never needs.

    return sha256(data).hexdigest()
