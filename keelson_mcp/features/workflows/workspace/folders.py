"""A run's folders in the keelson home. Only the host can rename them, so a node cannot redirect one."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.features.workflows.workspace.shell import PYTHON
from keelson_mcp.settings.home import Home

FORGE = Path(__file__).with_name("forge.py")
_FORGE_LAUNCHER = f'#!/bin/sh\nKEELSON_FORGE="$0" exec {shlex.join([*PYTHON, str(FORGE)])} "$@"\n'


@dataclass(frozen=True)
class Folders:
    root: Path

    @classmethod
    def of(cls, home: Home, id: str) -> "Folders":
        return cls(home.root / "runs" / id)

    @property
    def home(self) -> Path:
        return self.root / "home"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def scratch(self) -> Path:
        """The working folder of a run that has no project."""
        return self.root / "scratch"

    @property
    def given(self) -> Path:
        """Values, scripts and programs that the host writes for nodes. Nodes can only read them."""
        return self.root / "given"

    @property
    def logs(self) -> Path:
        """What the nodes printed. No sandbox includes it."""
        return self.root / "logs"

    @property
    def first_programs(self) -> Path:
        """It comes before the caller's PATH."""
        return self.given / "first"

    @property
    def last_programs(self) -> Path:
        """It comes after the caller's PATH."""
        return self.given / "bin"

    def create(self, uv: Path) -> None:
        for folder in (self.home, self.artifacts, self.scratch, self.first_programs, self.last_programs):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.write_given({"first/forge": _FORGE_LAUNCHER})
        (self.first_programs / "forge").chmod(0o700)
        (self.last_programs / "uv").unlink(missing_ok=True)
        (self.last_programs / "uv").symlink_to(uv)

    def write_given(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            with open(f"{self.given}/{name}", "wb") as file:
                file.write(text.encode(errors="replace"))

    def delete_given(self) -> None:
        """Delete the values and scripts that nodes were given, which may hold secrets."""
        for path in self.given.glob("*.*"):
            with contextlib.suppress(OSError):
                path.unlink()

    def tidy(self) -> list[Path]:
        """Remove all but the logs and what the nodes made, and return the folders that hold the latter.

        The hidden entries of the home go too: they are programs' settings, caches and logins.
        Call it, like `remove`, once no process of the run is left.
        """
        _remove(self.given)
        kept = []
        for folder in (self.artifacts, self.scratch, self.home):
            folder.chmod(0o700)
            for hidden in list(folder.glob(".*")) if folder == self.home else ():
                _remove(hidden)
            if any(folder.iterdir()):
                kept.append(folder)
            else:
                folder.rmdir()
        if not (kept or self.logs.exists()):
            self.remove()
        return kept

    def remove(self) -> None:
        _remove(self.root)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(0o700)
    for parent, folders, _ in os.walk(path):  # Some tools leave folders that are read-only.
        for folder in folders:
            if not os.path.islink(inner := os.path.join(parent, folder)):
                os.chmod(inner, 0o700)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path)
