"""Replacing a file in one step, and waiting for the disk. Both block, and raise `OSError`."""

import os
import tempfile
from pathlib import Path


def replace_file(path: Path, contents: bytes, *, mode: int = 0o600, flush: bool = True) -> None:
    """No reader sees half of it, and a link at `path` is replaced, not followed.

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
    """Wait until the disk has a file, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
