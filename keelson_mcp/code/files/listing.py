"""Lists a checkout's files by git's ignore rules. Git is not run, since its config can name programs."""

import os
from collections.abc import Iterator
from pathlib import Path

from keelson_mcp.code.files.globs import Ignores
from keelson_mcp.system import nofollow

INSTALLED = frozenset({"node_modules", "site-packages"})
"""The names of the folders that hold other people's packages."""
_RULES_BYTES = 1 << 20
_Rules = tuple[tuple[int, Ignores], ...]
"""Innermost first, each with the length of its folder's path."""


def walk(root: Path, git_dir: Path | None, under: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each regular file, with its path from `root`. An entry can be used only until the next is taken.

    The folder `under` is listed even if it is ignored itself.
    """
    rules = _with_rules((), git_dir / "info" / "exclude", "") if git_dir else ()
    prefix = ""
    for name in Path(under).parts:
        rules, prefix = _with_rules(rules, root / prefix / ".gitignore", prefix), f"{prefix}{name}/"
    start, pending = prefix, [(prefix, rules)]
    while pending:
        prefix, rules = pending.pop()
        try:
            with nofollow.folder(root / prefix) as fd, os.scandir(fd) as found:
                entries = {entry.name: entry for entry in found}
                if entries.pop(".git", None) and prefix != start and _is_worktree(root / prefix):
                    continue
                if ".gitignore" in entries:
                    rules = _with_rules(rules, root / prefix / ".gitignore", prefix)
                for name, entry in entries.items():
                    path, is_folder = prefix + name, entry.is_dir(follow_symlinks=False)
                    if _ignored(rules, path, is_folder):
                        continue
                    if is_folder:
                        pending.append((f"{path}/", rules))
                    elif entry.is_file(follow_symlinks=False):
                        yield path, entry
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue  # It went away meanwhile, or is another user's.


def _ignored(rules: _Rules, path: str, is_folder: bool) -> bool:
    for start, ignores in rules:
        if (verdict := ignores.is_ignored(path[start:], folder=is_folder)) is not None:
            return verdict
    return False


def _with_rules(rules: _Rules, file: Path, prefix: str) -> _Rules:
    return ((len(prefix), Ignores(data)), *rules) if (data := _read_small(file)) else rules


def _is_worktree(folder: Path) -> bool:
    """A nested worktree, unlike a submodule, would list every file a second time."""
    return _read_small(folder / ".git").split(b"/")[-2:-1] == [b"worktrees"]


def _read_small(path: Path) -> bytes:
    try:
        return nofollow.read(path, _RULES_BYTES)[0]
    except OSError:
        return b""
