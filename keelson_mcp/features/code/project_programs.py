"""Finds and confines the programs that analyse a project: its linters and language servers.

Such a program may read the project, write only a cache in the keelson home, and reach no network.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.core import Core
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.launch import search_path_of

_PROGRAM_FOLDERS = (".venv/bin", "venv/bin", "node_modules/.bin")


@dataclass(frozen=True)
class ProjectPrograms:
    core: Core
    workspace: Workspace
    caller_env: Mapping[str, str]

    def installed(self, folder: Path) -> list[Path]:
        """The project's folders of programs, in and above a folder of it, nearest first."""
        above = (self.workspace.root / each for each in (folder, *folder.parents))
        return [each / name for each in above for name in _PROGRAM_FOLDERS if os.path.isdir(each / name)]

    def find(self, name: str, first: Sequence[Path] = (), last: Sequence[Path] = ()) -> str | None:
        """A program on the caller's PATH, or in folders before and after it."""
        return shutil.which(name, path=":".join(map(str, [*first, *search_path_of(self.caller_env), *last])))

    def launch(
        self,
        argv: Sequence[str],
        cwd: Path,
        home: Path,
        *,
        env: Mapping[str, str],
        first_on_path: Sequence[Path] = (),
        read: Sequence[Path] = (),
        own_read: Sequence[Path] = (),
        own_write: Sequence[Path] = (),
    ) -> Launch:
        workspace = self.workspace
        git_dirs = workspace.project.git_dirs if workspace.project else ()
        granted = (workspace.root, *git_dirs, *workspace.place.read, *workspace.place.write, *read)
        readable = tuple(p for p in dict.fromkeys(granted) if not p.is_relative_to(self.core.home.root))
        search = [*map(str, first_on_path), self.caller_env.get("PATH") or os.defpath]
        return Launch(
            tuple(argv),
            cwd,
            {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1", "NO_COLOR": "1", **env},
            home,
            Sandbox(read=readable, network=False),
            {**self.caller_env, "PATH": ":".join(search)},
            self.core.settings.config.unconfined,
            (*own_read, *([workspace.root] if workspace.root not in readable else [])),
            tuple(own_write),
            toolchains=True,
        )
