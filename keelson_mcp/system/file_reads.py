"""Reads files and folders that a child may control. Whatever cannot be read counts as empty."""

import contextlib
import os
from pathlib import Path

from keelson_mcp.system.fds import closing


def head(path: str | Path, size: int = 4096) -> str:
    """The start of a file, up to any NUL. It does not wait on a pipe that a child left in its place."""
    with contextlib.suppress(OSError), closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as fd:
        return os.fsdecode(os.read(fd, size).partition(b"\0")[0])
    return ""


def read_regular(file: Path) -> bytes:
    try:
        return file.read_bytes() if file.is_file() else b""
    except OSError:  # Git also skips a config file that is missing.
        return b""


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted(found, key=lambda entry: entry.name)
    except OSError:
        return []


def is_program(path: str | Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
