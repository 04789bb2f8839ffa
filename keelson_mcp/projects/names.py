"""Registered projects, which a client without a working directory selects with `?project=`."""

import os
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.database.connection import refusal_for
from keelson_mcp.projects.detect import find_project
from keelson_mcp.system.signal import Signal

_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Registered:
    name: str
    path: str


class ProjectNames:
    def __init__(self, database: apsw.Connection) -> None:
        self.removed = Signal()
        self._database = database

    @cached_property
    def _checkouts(self) -> dict[str, Path]:
        return {name: Path(path) for name, path in self._run("SELECT name, checkout FROM projects")}

    def all(self) -> list[Registered]:
        return [Registered(name, str(checkout)) for name, checkout in sorted(self._checkouts.items())]

    def add(self, folder: str, name: str | None) -> Registered:
        """Register the checkout that holds a folder. Doing so again changes nothing."""
        if not (os.path.isabs(folder) and os.path.isdir(folder)):
            raise Refusal("bad_arguments", f"{folder} is not a folder.", "Name the project's folder.")
        checkout = find_project(Path(folder)).checkout
        if name is None:
            made = re.sub(r"[^\w.-]+", "-", checkout.name, flags=re.ASCII).strip("-.")[:64]
            name = next((known for known, path in self._checkouts.items() if path == checkout), made)
        if not _NAME.fullmatch(name):
            remedy = "Give `--name` up to 64 letters, digits, dots, dashes and underscores."
            raise Refusal("bad_arguments", f"{name or checkout.name!r} cannot be a project's name.", remedy)
        if (taken := self._checkouts.get(name, checkout)) != checkout:
            remedy = f"Choose another with `--name`, or run `keelson-mcp project remove {name}`."
            raise Refusal("duplicate_project", f"The name {name!r} stands for {taken}.", remedy)
        self._run("INSERT OR IGNORE INTO projects VALUES (?, ?)", name, str(checkout))
        self._checkouts[name] = checkout
        return Registered(name, str(checkout))

    def remove(self, name: str) -> Registered:
        if name not in self._checkouts:
            remedy = nearest(name, self._checkouts) or "See `keelson-mcp project list`."
            raise Refusal("unknown_project", f"No project is registered as {name[:200]!r}.", remedy)
        self._run("DELETE FROM projects WHERE name = ?", name)
        checkout = self._checkouts.pop(name)
        self.removed.fire()
        return Registered(name, str(checkout))

    def find(self, wanted: str) -> Project:
        """Find a registered project by name, or by the absolute path of a folder in any of its worktrees."""
        if checkout := self._checkouts.get(wanted):
            if project := _project_at(checkout):
                return project
            remedy = f"Run `keelson-mcp project remove {wanted}`, and add it again where it is now."
            raise Refusal("unknown_project", f"The project {wanted!r} is no longer at {checkout}.", remedy)
        if not os.path.isabs(wanted):
            remedy = f"{nearest(wanted, self._checkouts)} Register it with `keelson-mcp project add FOLDER`."
            raise Refusal("unknown_project", f"No project is registered as {wanted[:200]!r}.", remedy.strip())
        if os.path.isdir(wanted) and self.holds(found := find_project(Path(wanted))):
            return found
        remedy = f"Register it with `keelson-mcp project add {shlex.quote(wanted[:1000])}`."
        raise Refusal("unknown_project", f"{wanted[:1000]!r} is no folder of a registered project.", remedy)

    def holds(self, project: Project) -> bool:
        checkouts = self._checkouts.values()
        known = filter(None, map(_project_at, checkouts))
        return project.checkout in checkouts or any(other.id == project.id for other in known)

    def _run(self, sql: str, *values: str) -> list[tuple[str, str]]:
        try:
            return [(str(name), str(path)) for name, path in self._database.execute(sql, values)]
        except apsw.Error as error:
            raise refusal_for(Path(self._database.filename), error) from error


def _project_at(checkout: Path) -> Project | None:
    """None once the folder is gone, or has become part of a larger checkout that nobody registered."""
    project = find_project(checkout)
    return project if project.checkout == checkout and os.path.isdir(checkout) else None
