"""Finds a folder's project. Every connection needs this, so it reads git's files instead of running git."""

import os
from collections.abc import Iterable
from pathlib import Path

from keelson_mcp.contract.caller import Project

_POINTER_BYTES = 8192
_CONFIG_BYTES = 1024 * 1024


def find_project(folder: Path) -> Project:
    """The nearest repository at or above `folder`, else the folder itself."""
    folder = _real(folder)
    for checkout in (folder, *folder.parents):
        marker = checkout / ".git"
        if not _is_ours(marker, folder):
            continue
        if os.path.isfile(marker) or os.path.islink(marker):
            return _linked(checkout) or Project(str(checkout), checkout)
        if _is_git_dir(marker):
            return Project(str(marker), checkout)
    return Project(str(folder), folder)


def is_among(project: Project, folders: Iterable[str]) -> bool:
    """Whether one of these folders lies in the project."""
    paths = map(os.path.expanduser, folders)
    return any(os.path.isdir(path) and find_project(Path(path)).id == project.id for path in paths)


def _is_ours(marker: Path, folder: Path) -> bool:
    """Another user's `/tmp/.git` must not make all of `/tmp` our project."""
    try:
        return marker.lstat().st_uid in (os.getuid(), folder.stat().st_uid)
    except OSError:
        return False


def _linked(checkout: Path) -> Project | None:
    """The project of a checkout whose git directory lies elsewhere.

    Whoever can write the checkout can write its `.git`, and what that names becomes a grant and an
    identity. So it counts only if the git directory points back to this checkout.
    """
    marker = checkout / ".git"
    git_dir = _real(marker) if os.path.isdir(marker) else _target(marker, "gitdir: ")
    if git_dir is None or not _is_git_dir(git_dir):
        return None
    if _target(git_dir / "gitdir") == marker:
        # A forged git directory could name any `commondir`. A real one lies inside its own.
        common = git_dir.parent.parent
        if git_dir.parent.name != "worktrees" or _target(git_dir / "commondir") != common:
            return None
        if not _is_git_dir(common):
            return None
    elif _worktree_setting(git_dir) == checkout:
        common = git_dir
    else:
        return None
    return Project(str(common), checkout, () if common.is_relative_to(checkout) else (common,))


def _is_git_dir(path: Path) -> bool:
    return os.path.lexists(path / "HEAD")


def _target(pointer: Path, prefix: str = "") -> Path | None:
    """The path that a one-line file names, which may be relative to that file's folder."""
    line = _text(pointer, _POINTER_BYTES).rstrip("\r\n")
    if not line or not line.startswith(prefix):
        return None
    return _real(pointer.parent / line.removeprefix(prefix))


def _worktree_setting(git_dir: Path) -> Path | None:
    """`core.worktree`, by which a submodule's git directory names its checkout."""
    for name in ("config.worktree", "config"):
        section = ""
        for line in map(str.strip, _text(git_dir / name, _CONFIG_BYTES).split("\n")):
            key, _, value = map(str.strip, line.partition("="))
            if line.startswith("["):
                section = line.lower()
            elif section == "[core]" and key.lower() == "worktree":
                # Git quotes a value that holds `#` or `;`, and escapes quotes and backslashes.
                parts = value.removeprefix('"').removesuffix('"') if value.startswith('"') else value
                return _real(git_dir / "\\".join(p.replace('\\"', '"') for p in parts.split("\\\\")))
    return None


def _text(path: Path, limit: int) -> str:
    """A small file's text. It is empty for anything but a regular file, such as a pipe that would block."""
    if not os.path.isfile(path):
        return ""
    try:
        with path.open("rb") as file:
            contents = file.read(limit)
    except OSError:
        return ""
    return "" if b"\0" in contents else os.fsdecode(contents)


def _real(path: Path) -> Path:
    # Unlike `Path.resolve`, this does not raise on a loop of links.
    return Path(os.path.realpath(path))
