"""Removes the private homes of shells and language servers once they are no longer used."""

import contextlib
import os
import shutil
import time
from pathlib import Path

KEPT_DAYS = 30


def sweep(wanted: Path) -> None:
    """Mark this home as used. If it is new, remove the homes that have expired."""
    with contextlib.suppress(OSError):
        if wanted.exists():
            os.utime(wanted)
            return
        for home in wanted.parent.iterdir():
            if time.time() - home.stat().st_mtime > KEPT_DAYS * 24 * 3600:
                shutil.rmtree(home, ignore_errors=True)
