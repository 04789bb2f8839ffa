"""Decides whether new contents of a guarded git file are harmless, so that git commands still work."""

import os
import re
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.git_config import parse_config
from keelson_mcp.guardian.profile import within
from keelson_mcp.guardian.project_guard.guard import ProjectGuard
from keelson_mcp.guardian.project_guard.setup import CONFIG_FILES
from keelson_mcp.system.file_reads import read_regular

MAX_BYTES = 1 << 20
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|symlinks|ignorecase|precomposeunicode"
    r"|autocrlf|eol|safecrlf|quotepath|sparsecheckout(cone)?|commitgraph|untrackedcache)"
    r"|extensions\.(objectformat|refstorage|relativeworktrees|worktreeconfig|partialclone)"
    r"|(user|author|committer)\.(name|email)|(commit|tag)\.gpgsign|gc\.auto|maintenance\.auto|index\.sparse"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|init\.defaultbranch|advice\.\w+|merge\.(ff|conflictstyle)"
    r"|lfs\.repositoryformatversion|rerere\.\w+|fetch\.prune|rebase\.auto(stash|squash)"
    r"|branch\..+\.(merge|rebase|description|[\w-]+-merge-base)|submodule\.(.+\.)?active"
    r"|remote\..+\.(fetch|tagopt|promisor|partialclonefilter|gh-resolved)"
)
_ADDRESS = re.compile(r"(remote|submodule)\..+\.url")
_REMOTE_NAME = re.compile(r"branch\..+\.remote")
_NETWORK_URL = re.compile(r"(https?|ssh|git)://\w\S*|\w[\w.-]*@\w[\w.-]*:\S+")
_INNER_GIT_DIR = re.compile(r"/worktrees/[^/]+|(/worktrees/[^/]+)?/modules/.+")
"""The git directories inside another whose own config and hooks are guarded."""
_SUBMODULE_DIR = re.compile(r"(/worktrees/[^/]+)?/modules/")
_NAMES_HOOKS = re.compile(r"core\.(hookspath|fsmonitor)|include.*\.path")
_EXEC = re.compile(rb"^[^\S\n]*(?:x|exec).*", re.MULTILINE)
_STRATEGY = re.compile(r"[\w-]*\n?")
"""Git runs `git-merge-NAME`, which is a path if the name has a slash."""


def is_harmless(git: str | None, path: str, content: bytes, guard: ProjectGuard) -> bool:
    if len(content) > MAX_BYTES:
        return False
    try:
        match guard.kind(path):
            case "config":
                return git is not None and _is_harmless_config(git, path, content, guard)
            case "steps":
                return git is not None and _are_harmless_steps(git, Path(path), content)
            case kind:
                return kind == "pointer" and _is_harmless_pointer(path, content, guard)
    except Refusal:  # Git cannot read it.
        return False


def is_harmless_removal(git: str | None, path: str, guard: ProjectGuard) -> bool:
    try:
        return not (git and guard.kind(path) == "config" and _moves_hooks(git, Path(path), b""))
    except Refusal:  # Git cannot read it, so it runs no hooks.
        return True


def _moves_hooks(git: str, path: Path, content: bytes) -> bool:
    """Whether a submodule that has hooks gets another `core.worktree`, to which their path is relative."""
    files = {file: read_regular(file) for file in map(path.with_name, CONFIG_FILES)}
    old, new = (
        [setting for file, text in texts.items() if text for setting in parse_config(git, file, text)]
        for texts in (files, files | {path: content})
    )
    before, after = ({value for key, value in each if key == "core.worktree"} for each in (old, new))
    return before != after and any(_NAMES_HOOKS.fullmatch(key) for key, _ in new)


def _are_harmless_steps(git: str, path: Path, content: bytes) -> bool:
    """Whether a rebase or cherry-pick that the user continues runs no program that the child chose."""
    if path.name == "git-rebase-todo":
        return set(_EXEC.findall(content)) <= set(_EXEC.findall(read_regular(path)))
    if path.name == "opts":
        options = parse_config(git, path, content)
        return all(_STRATEGY.fullmatch(value) for key, value in options if key == "options.strategy")
    return path.name == "strategy" and _STRATEGY.fullmatch(os.fsdecode(content)) is not None


def _is_harmless_config(git: str, path: str, content: bytes, guard: ProjectGuard) -> bool:
    """Whether the changes start no program, and alter none of the user's remotes."""
    old, new = (parse_config(git, Path(path), text) for text in (read_regular(Path(path)), content))
    inside = next((path[len(folder) :] for folder in _git_dirs(guard) if within(path, folder)), None)
    is_users_own = inside is not None and not _SUBMODULE_DIR.match(inside)
    remotes = {key[len("remote.") : -len(".url")] for key, _ in new if re.fullmatch(r"remote\..+\.url", key)}

    def is_allowed(key: str, value: str) -> bool:
        # A push to a folder runs its hooks, and git treats an unknown remote name as a folder.
        if _ADDRESS.fullmatch(key):
            # A `config.worktree` adds to `config`, so an address there could extend an existing remote.
            is_new = key not in dict(old) and inside == "/config"
            is_acceptable = key.startswith("submodule.") or _NETWORK_URL.fullmatch(value) is not None
            return not is_users_own or (is_new and is_acceptable)
        if _REMOTE_NAME.fullmatch(key):
            return value == "." or value in remotes or _NETWORK_URL.fullmatch(value) is not None
        if key == "core.worktree" and ".git/modules/" in path:
            return guard.covers(os.path.realpath(os.path.join(os.path.dirname(path), value)))
        return False

    def is_checked(key: str) -> bool:
        is_remote = _ADDRESS.fullmatch(key) or _REMOTE_NAME.fullmatch(key)
        return bool(is_remote) or (key == "core.worktree" and not is_users_own)

    def others(settings: list[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(key, value) for key, value in settings if not (_HARMLESS.fullmatch(key) or is_checked(key))]

    changed = [setting for setting in new if is_checked(setting[0]) and setting not in old]
    lost = {key for key, _ in old if _ADDRESS.fullmatch(key) and key.startswith("remote.")} - dict(new).keys()
    if (is_users_own and lost) or _moves_hooks(git, Path(path), content):
        return False
    return others(old) == others(new) and all(is_allowed(*setting) for setting in changed)


def _is_harmless_pointer(path: str, content: bytes, guard: ProjectGuard) -> bool:
    """Whether a `.git` or `commondir` file leads to a guarded git directory, by a path that cannot change."""
    line = os.fsdecode(content).removesuffix("\n")
    if os.path.basename(path) == "commondir":
        return line == "../.."
    target = line.removeprefix("gitdir: ")
    if target == line or not target.isprintable() or os.path.normpath(target) != target:
        return False
    above = re.match(r"(\.\./)+\.git", target)
    git_dirs = [above[0]] if above else _git_dirs(guard)
    is_known = any(within(target, each) and _INNER_GIT_DIR.fullmatch(target, len(each)) for each in git_dirs)
    return is_known and guard.covers(os.path.normpath(os.path.join(os.path.dirname(path), target)))


def _git_dirs(guard: ProjectGuard) -> list[str]:
    """The guarded git directories, and those that `git init` would create in the top folders."""
    return [*guard.git_dirs, *(f"{top}/.git" for top in guard.tops)]
