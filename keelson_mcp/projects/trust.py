"""Which projects the operator trusts, and so whose `.keelson` folder counts.

Trust is given to one text of a project's config. Until then that file is not even opened, so cloning a
repository and starting an agent in it runs nothing from it.
"""

import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.config import ProjectConfig
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import parse_project_config, read_text, salvaged_policy, stamp_of
from keelson_mcp.settings.policy import PolicySettings
from keelson_mcp.system.signal import Signal

FOLDER = ".keelson"


@dataclass(frozen=True)
class TrustState:
    trusted: bool
    config: ProjectConfig
    """The config in force. After an edit it has only the last trusted policy, so that denials still apply."""
    problem: Refusal | None = None
    edited: PolicySettings | None = None
    """The policy of a text that is not trusted yet. It can only restrict, so it applies at once."""


_UNTRUSTED = TrustState(False, ProjectConfig())


def config_path(project: Project) -> Path:
    return project.checkout / FOLDER / "config.toml"


def untrusted(project: Project, why: str = "is not trusted") -> Refusal:
    remedy = f"Read it, then run `keelson-mcp trust {shlex.quote(str(project.checkout))}`."
    return Refusal("untrusted_project", f"{project.checkout / FOLDER} {why}, so it does not count.", remedy)


class Trust:
    def __init__(self, database: apsw.Connection, home: Home) -> None:
        self.changed = Signal()
        self._database = database
        self._home = home
        self._texts: dict[str, list[str]] = {}
        """By project, the texts that were trusted, oldest first. Its worktrees may be on different ones."""
        self._seen: dict[Path, tuple[object, TrustState]] = {}
        for project, text in database.execute("SELECT project, config FROM trust ORDER BY rowid"):
            self._texts.setdefault(os.fsdecode(project), []).append(text)

    def state(self, project: Project | None) -> TrustState:
        """The current state. For a trusted project this costs one `stat`."""
        if project is None or project.id not in self._texts:
            return _UNTRUSTED
        seen = self._seen.get(project.checkout)
        stamp = stamp_of(config_path(project))
        if seen and seen[0] == stamp:
            return seen[1]
        state = self._evaluate(project)
        self._seen[project.checkout] = stamp, state
        if seen and seen[1] != state:
            self.changed.fire()
        return state

    def _evaluate(self, project: Project) -> TrustState:
        path, texts = config_path(project), self._texts[project.id]
        try:
            if (text := self._text(project)) in texts:
                return TrustState(True, parse_project_config(text, path))
            edited = parse_project_config(text, path).policy
            problem = untrusted(project, "has a config that changed since it was trusted")
        except Refusal as refusal:
            edited, problem = salvaged_policy(path), refusal
        last = ProjectConfig(policy=parse_project_config(texts[-1], path).policy)
        return TrustState(False, last, problem, edited)

    def _text(self, project: Project) -> str:
        # In the user's home folder, `.keelson` is the keelson home itself.
        is_home = (project.checkout / FOLDER).resolve() == self._home.root
        return "" if is_home else read_text(config_path(project))

    def read(self, project: Project) -> tuple[str, str, ProjectConfig]:
        """The project's config as it is now: its text, its digest, and its parsed value."""
        text = self._text(project)
        digest = hashlib.sha256(text.encode()).hexdigest()
        return text, digest, parse_project_config(text, config_path(project))

    def grant(self, project: Project, text: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO trust VALUES (?, ?)", (project.key, text))
        self._texts[project.id] = [*(t for t in self._texts.get(project.id, ()) if t != text), text]
        self._invalidate()

    def revoke(self, project: Project) -> None:
        self._database.execute("DELETE FROM trust WHERE project = ?", (project.key,))
        self._texts.pop(project.id, None)
        self._invalidate()

    def _invalidate(self) -> None:
        self._seen.clear()
        self.changed.fire()

    def describe(self, project: Project | None) -> Json | None:
        """For `status`."""
        if project is None:
            return None
        state, folder = self.state(project), project.checkout / FOLDER
        ignored = state is _UNTRUSTED and os.path.isdir(folder) and folder.resolve() != self._home.root
        problem = untrusted(project) if ignored else state.problem
        return {"path": str(project.checkout), "trusted": state.trusted, "error": problem and str(problem)}
