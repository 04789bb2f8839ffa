"""Finds the narrowest useful grant that would allow what was denied, and who may give it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from keelson_mcp.contract.caller import Project
from keelson_mcp.guardian.default_paths import STANDARD_FOLDERS
from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.profile import Grant, Protected, exposed, within
from keelson_mcp.guardian.project_guard.guard import has_guarded_name, is_env_file
from keelson_mcp.guardian.tmpdirs import SHARED_FOLDERS
from keelson_mcp.settings.variables import literal

PROJECT = "${project}"
MAX_REPORTED = 6
_HOOK_INSTALL = (
    " If this was husky installing git hooks, no grant is needed: skip it with HUSKY=0, and have the user run"
    " `npx husky` in their own shell."
)
"""Husky sets `core.hooksPath`, then rewrites `.husky/_`. Granting one file leads to the next denial."""


@dataclass(frozen=True)
class GrantAdvice:
    denial: Denial
    kind: Literal["project", "ordinary", "credential", "guarded", "network"] | None = None
    """None if no grant can allow it."""
    grants: tuple[Grant, ...] = ()
    """The first is shown to the user. For a project, the rest are its git directories."""
    why_not: str = ""
    may_be_written: bool = False
    """A grant to write there would not be refused either."""

    @property
    def place(self) -> str:
        """The path as it is written in the config."""
        return PROJECT if self.kind == "project" else literal(self.grants[0].path)

    @property
    def warning(self) -> str:
        """What the user should know before allowing it, to follow a sentence."""
        if self.kind == "credential":
            return " Those are credentials."
        if self.kind != "guarded":
            return ""
        path = self.denial.subject
        if self.denial.access == "read" or is_env_file(os.path.basename(path)):
            return " It may hold secrets."
        hint = _HOOK_INSTALL if path.endswith("/.git/config") or "/.husky/_/" in f"{path}/" else ""
        return f" What is written there can run outside the sandbox.{hint}"

    @property
    def options(self) -> tuple[str, ...]:
        """The options of `keelson-mcp grant` that allow it."""
        if not self.grants:
            return self.denial.options
        grant, option = self.grants[0], f"--{self.denial.access}"
        if not grant.to_be_made:
            return option, self.place
        is_folder = self.denial.action == "mkdir" or grant.path != self.denial.subject
        return option, f"{self.place}{'/' * is_folder}", "--create"


def advise(denial: Denial, plan: Plan, project: Project | None) -> GrantAdvice:
    path, access = denial.subject, denial.access
    if denial.action == "network":
        return GrantAdvice(denial, "network")
    if denial.action == "other":
        return GrantAdvice(denial)
    if denial.action == "connect":
        return GrantAdvice(denial, why_not="that is another program's socket")
    if within(path, "/proc"):
        every = Grant("/proc", "/proc", "read", "entry")
        return GrantAdvice(denial, "ordinary", (every,)) if access == "read" else GrantAdvice(denial)

    def grant(place: str | Path) -> Grant:
        is_missing = not os.path.lexists(place)
        return Grant(str(place), str(place), access, "entry", (), is_missing, os.path.isfile(place))

    def allowing(kind: Literal["project", "ordinary"], *places: str) -> GrantAdvice:
        grants, name = tuple(map(grant, places)), os.path.basename(places[0])
        if kind == "ordinary" and (is_env_file(name) or (access == "write" and has_guarded_name(places[0]))):
            return GrantAdvice(denial, "guarded", grants)
        is_closed = has_guarded_name(places[0]) or exposed(replace(grants[0], access="write"), plan.protected)
        return GrantAdvice(denial, kind, grants, may_be_written=not is_closed)

    if protected := exposed(grant(path), plan.protected):
        return _of_protected(denial, grant(path), protected)
    if denial.guarded:
        return GrantAdvice(denial, "guarded", (grant(path),)) if path.isprintable() else GrantAdvice(denial)
    checkout = None
    if project and not exposed(grant(project.checkout), plan.protected):
        checkout = str(project.checkout)
        folders = [checkout, *map(str, project.git_dirs)]
        if any(within(path, folder) for folder in folders):
            return allowing("project", *folders)
        if within(checkout, path):
            return GrantAdvice(denial, why_not="that folder contains the project and its neighbours")
    shared = *SHARED_FOLDERS, *(f"{plan.user_home}/{name}" for name in STANDARD_FOLDERS)
    for place in _places(denial, plan.user_home):
        is_wide = place in shared or (checkout and within(checkout, place))
        if place.isprintable() and not (is_wide or exposed(grant(place), plan.protected)):
            return allowing("ordinary", place)
    return GrantAdvice(denial)


def _of_protected(denial: Denial, grant: Grant, protected: Protected) -> GrantAdvice:
    is_service_credential = protected.credential == "service" and within(grant.path, protected.path)
    if not (is_service_credential and grant.path.isprintable()):
        return GrantAdvice(denial, why_not=f"that would expose {protected.what}")
    if denial.action in ("create", "remove") and grant.path != protected.path:
        grant = replace(grant, path=os.path.dirname(grant.path), to_be_made=False, is_file=False)
    return GrantAdvice(denial, "credential", (replace(grant, source="credential"),))


def _places(denial: Denial, user_home: str) -> Iterator[str]:
    """What could be granted, the most useful first."""
    path = Path(denial.subject)
    # Git touches many files in turn, so nothing less than the repository would do.
    yield from (str(folder.parent) for folder in (path, *path.parents) if folder.name == ".git")
    if own := program_folder(denial.subject, user_home):
        yield own
    if denial.action in ("create", "mkdir", "remove"):
        yield str(path.parent)
    yield str(path)


def program_folder(path: str, user_home: str) -> str | None:
    """The hidden folder of the home, such as `~/.notes` or `~/.config/notes`, that a path is or lies in."""
    for base in (*(f"{user_home}/{folder}" for folder in reversed(STANDARD_FOLDERS)), user_home):
        if path.startswith(f"{base}/"):
            own = f"{base}/{path[len(base) + 1 :].partition('/')[0]}"
            is_shared = own[len(user_home) + 1 :] in STANDARD_FOLDERS or not own.startswith(f"{user_home}/.")
            return None if is_shared else own
    return None


def distinct(advices: Sequence[GrantAdvice]) -> list[GrantAdvice]:
    """Drop each advice whose denial another one's grant would also fix."""

    def covers(wider: GrantAdvice, other: GrantAdvice) -> bool:
        if not (wider.grants and other.grants):
            return (wider.options or wider.denial.what) == (other.options or other.denial.what)
        is_enough = wider.denial.access in ("write", other.denial.access)
        is_enough &= other.kind != "guarded" or wider.kind == "guarded"
        return is_enough and within(other.grants[0].path, wider.grants[0].path)

    kept: list[GrantAdvice] = []
    for advice in advices:
        if not any(covers(other, advice) for other in kept):
            kept = [*(other for other in kept if not covers(advice, other)), advice]
    return kept


def explain(denials: Sequence[Denial], plan: Plan, project: Project | None) -> list[GrantAdvice]:
    return distinct([advise(denial, plan, project) for denial in denials])[:MAX_REPORTED]
