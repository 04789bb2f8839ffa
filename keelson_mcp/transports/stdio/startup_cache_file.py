"""The file of a saved opening: its name and its form. Standard library only.

The host writes it and the shim answers from it while a host boots. Each line is `ERA METHOD RESULT`, so
the shim can pass a result on byte for byte, without parsing it.
"""

import os

from keelson_mcp.version import VERSION

FOLDER = "openings"

Opening = dict[tuple[str, str], bytes]
"""Encoded results, by era (`handshake` or `stateless`) and method."""


def checkout_of(folder: str | None) -> str | None:
    """The top of the working tree that holds the folder, else the folder."""
    above = folder
    while above and not os.path.lexists(os.path.join(above, ".git")):
        above = None if above == "/" else os.path.dirname(above)
    return above or folder


def path_of(home: str, config_digest: str, checkout: str | None, only: str | None) -> str:
    return os.path.join(home, FOLDER, _digest(ascii((VERSION, config_digest, checkout, only)).encode()))


def dump(opening: Opening) -> bytes:
    return b"".join(f"{era} {method} ".encode() + result + b"\n" for (era, method), result in opening.items())


def load(home: str, folder: str | None, only: str | None) -> Opening:
    """What was saved for the config as it now stands. Empty if nothing whole was: the host will answer.

    With no folder, it is the opening of a client in no project, which holds what all projects have.
    """
    try:
        digest = _digest(_read(os.path.join(home, "config.toml")))
        *lines, rest = _read(path_of(home, digest, checkout_of(folder), only)).split(b"\n")
        rows = [line.split(b" ", 2) for line in lines]
        return {} if rest else {(era.decode(), method.decode()): result for era, method, result in rows}
    except (OSError, ValueError):
        return {}


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""


def _digest(data: bytes) -> str:
    from hashlib import sha256  # It loads OpenSSL, which a shim that finds a running host never needs.

    return sha256(data).hexdigest()
