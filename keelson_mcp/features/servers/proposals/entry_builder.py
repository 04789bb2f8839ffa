"""Builds a server's entry: resolves its paths, and adds the grants that the guardian would accept.

It does not know what a server needs; `proposed_grants` does.
"""

import contextlib
import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.guardian import Launch
from keelson_mcp.guardian.default_paths import protected_places, system_grants
from keelson_mcp.guardian.launch import user_homes
from keelson_mcp.guardian.profile import Grant, Protected, exposed, within
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import Variable, fill, literal

Access = Literal["read", "write"]
PROJECT = "${project}"
UNCONFINED = "run it unconfined with `sandbox = false` (for `add`, --no-sandbox)"
UNKNOWN = "\0"
"""Stands for a secret or an unset variable. No template can hold it."""


class EntryBuilder:
    def __init__(self, entry: Json, id: str, folder: Path, env: Mapping[str, str], home: Home) -> None:
        self.entry, self.env, self.folder = copy.deepcopy(entry), env, folder
        self.private_home, self.checkout = home.server_home(id), find_project(folder).checkout
        self.launch = Launch(("",), None, {}, self.private_home, None, env)
        self.notes: list[str] = []
        self.problems: list[str] = []
        sandbox = entry.get("sandbox", True)
        self.confined = sandbox is not False
        self.sandbox: Json = copy.deepcopy(sandbox) if isinstance(sandbox, dict) else {}
        self._stated = [*self.sandbox.get("read", []), *self.sandbox.get("write", [])]
        self._protected = protected_places(self.launch, home)
        self.credentials: list[Path] = []
        """The credentials that the entry points at. `grant` skips them, as only the operator grants them."""

    @classmethod
    def of(cls, entry: ServerEntry, id: str, folder: Path, env: Mapping[str, str], home: Home) -> Self:
        """For an entry of the config, to ask what its paths mean for a caller in `folder`."""
        keys = entry.model_dump(exclude_defaults=True)
        return cls(keys if entry.sandbox else keys | {"sandbox": False}, id, folder, env, home)

    @classmethod
    def for_caller(cls, entry: ServerEntry, id: str, caller: Caller, home: Home) -> Self:
        folder = caller.project.checkout if caller.project else home.server_home(id)
        return cls.of(entry, id, folder, caller.env, home)

    def text(self, template: str) -> str | None:
        """A value as this user's call would fill it in, unless it takes a secret or an unset variable."""
        try:
            return fill(template, self._value)
        except (KeyError, ValueError):
            return None

    def partial_text(self, template: str) -> str:
        """As `text`, with `UNKNOWN` for each variable that has no value here."""

        def value(variable: Variable) -> str:
            with contextlib.suppress(KeyError):
                return self._value(variable)
            return UNKNOWN

        try:
            return fill(template, value)
        except ValueError:
            return UNKNOWN

    def _value(self, variable: Variable) -> str:
        if variable.kind != "env":
            return str({"project": self.checkout, "home": self.private_home}[variable.kind])
        if variable.default is None:
            return self.env[variable.name]
        return self.env.get(variable.name) or variable.default

    def place(self, template: str) -> Path | None:
        """Resolve a grant or an anchored path."""
        if not (text := self.text(template)) or "\0" in text:
            return None
        return Path(os.path.normpath(self.checkout / self._expand_user(text)))

    def path(self, text: str) -> Path:
        """Resolve a filled-in path against the server's working directory."""
        cwd = self.place(self.entry.get("cwd", "")) or self.checkout
        return Path(os.path.normpath(cwd / self._expand_user(text)))

    def _expand_user(self, text: str) -> str:
        return f"{self.launch.user_home}{text[1:]}" if text.partition("/")[0] == "~" else text

    def anchor(self, template: str, *, from_cwd: bool = True) -> str:
        """The same path, written so that it means the same in a private home, and from any folder."""
        if template.partition("/")[0] == "~":
            return literal(str(self.launch.user_home)) + template[1:]
        if os.path.isabs(self.text(template) or "/"):
            return template
        if from_cwd and "cwd" in self.entry:
            start = self.entry["cwd"]
        elif os.path.normpath(template) == "." or (
            self.entry.get("projects") and self.folder == self.checkout
        ):
            start = PROJECT
        else:  # An entry for every project must not run whatever a repository has under that name.
            start = literal(str(self.folder))
        return re.sub(r"(/\.)*/*$|/\.(?=/)", "", f"{start}/{template}") or "/"

    def forbidden(self, path: Path, access: Access) -> Protected | None:
        return exposed(Grant(str(path), os.path.realpath(path), access, "entry"), self._protected)

    def is_credential(self, path: Path) -> bool:
        """Whether it is, or lies in, one of the user's credential files and folders."""
        real, homes = os.path.realpath(path), (*user_homes(self.env), self.launch.user_config)
        is_users = any(within(each, str(home)) for home in homes for each in (real, str(path)))
        return is_users and any(p.what == "credentials" and within(real, p.path) for p in self._protected)

    def grant(self, template: str, access: Access, why: str) -> None:
        """Add a grant, unless the entry has one for that path, or the guardian would refuse it."""
        path = self.place(template)
        if not self.confined or path is None or path in self.credentials:
            return
        if self._covered(template, path, access):
            return
        # Which project is meant is known only when a client calls.
        if template != PROJECT and (place := self.forbidden(path, access)):
            fault = f"It needs to {access} {path} ({why}), but that would expose {place.what}."
            if self._stated:  # The user has chosen what to grant instead.
                self.notes.append(f"{fault} It was not granted.")
            else:
                self.problems.append(f"{fault} Name a narrower folder or move the data, or {UNCONFINED}.")
            return
        self.sandbox.setdefault(access, []).append(template)
        self.notes.append(f"May {access} {template}: {why}.")
        if template != PROJECT and (project := find_project(path)).checkout == path.resolve():
            for git_dir in project.git_dirs:
                self.grant(literal(str(git_dir)), access, "its git directory")

    def _covered(self, template: str, path: Path, access: Access) -> bool:
        real = os.path.realpath(path)
        given = (g.path for g in system_grants() if access == "read" or g.access == "write")
        if template != PROJECT and any(within(real, folder) for folder in (*given, str(self.private_home))):
            return True
        # A stated `read` is never raised to `write`.
        held = [*self._stated, *self.sandbox.get("write", []), *self.sandbox.get(access, [])]
        return any(
            within(real, os.path.realpath(folder))
            for other in held
            if (folder := self.place(other))
            and (other in self._stated or other.startswith(PROJECT) == template.startswith(PROJECT))
        )
