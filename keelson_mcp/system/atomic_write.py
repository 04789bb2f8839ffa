"""Atomic file replacement and fsync. Both block, and raise `OSError`."""

import os
import tempfile
from pathlib import Path

from keelson_mcp.system.fds import closing


def replace_file(path: Path, contents: bytes, *, mode: int = 0o600, flush: bool = True) -> None:
    """Replace a file atomically. A link at `path` is replaced, not followed.

    With `flush`, a power cut leaves the old contents or the new. `sync` the folder to be sure of the new.
    """
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".new")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(contents)
            if flush:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    with closing(os.open(path, os.O_RDONLY)) as descriptor:
        os.fsync(descriptor)
