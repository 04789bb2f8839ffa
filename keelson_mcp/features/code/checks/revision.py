"""The project as it was at a git revision, in a scratch folder.

Git runs confined, since a repository's config can name programs. It works on an index and an object store
of its own, and cannot write the project.
"""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.checks.check import Subject
from keelson_mcp.features.code.checks.run_linter import LinterRunner, Output

_ABANDONED_SECONDS = 24 * 3600
_UNKNOWN, _NO_REPOSITORY = 3, 4
_PREAMBLE = """
set -e
git() { command git -c core.splitIndex=false -c core.sparseCheckout=false -c core.fsmonitor=false \\
    -c core.hooksPath=/dev/null "$@"; }
export GIT_LFS_SKIP_SMUDGE=1
"""
# Before the first commit, HEAD is taken to be empty. A file must be in the index to be seen as renamed.
_COMPARE = f"""
git rev-parse --git-dir >/dev/null || exit {_NO_REPOSITORY}
tree=$(git rev-parse --quiet --verify --end-of-options "$2^{{tree}}") ||
    {{ [ "$2" = HEAD ] && tree=$(git hash-object -t tree /dev/null); }} || exit {_UNKNOWN}
index=$(git rev-parse --git-path index)
[ ! -f "$index" ] || cp -p "$index" "$1/index"
ln -s "$(cd "$(git rev-parse --git-path objects)" && pwd)" "$1/shared"
mkdir "$1/objects"
export GIT_INDEX_FILE="$1/index" GIT_OBJECT_DIRECTORY="$1/objects"
export GIT_ALTERNATE_OBJECT_DIRECTORIES="$1/shared"
printf '%s\\0' "$tree"
git ls-files -z --others --exclude-standard
printf '\\0'
git add --intent-to-add --ignore-errors . >&2 || true
git diff -z --name-status --find-renames --no-ext-diff --no-textconv "$tree" --
"""
_EXPORT = """
mkdir "$1/tree"
export GIT_INDEX_FILE="$1/then"
git read-tree "$2"
git checkout-index --all --ignore-skip-worktree-bits --prefix="$1/tree/" 2>/dev/null ||
    git checkout-index --all --force --prefix="$1/tree/"
"""


@dataclass
class Revision:
    runner: LinterRunner
    scratch: Path
    tree: str = ""
    changed: set[str] = field(default_factory=set)
    """Under their present names, with those that are gone. A submodule stands for all its files."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The earlier name, by the present one."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, runner: LinterRunner, name: str) -> AsyncIterator["Revision"]:
        revision = cls(runner, await asyncio.to_thread(_scratch, runner.cache))
        try:
            await revision._compare(name)
            yield revision
        finally:
            await asyncio.to_thread(shutil.rmtree, revision.scratch, ignore_errors=True)

    def touches(self, path: str) -> bool:
        while path and path not in self.changed:
            path = path.rpartition("/")[0]
        return bool(path)

    async def _git(self, script: str, argument: str) -> Output:
        argv = ("sh", "-c", _PREAMBLE + script, "git", str(self.scratch), argument)
        done = await self.runner.run(argv, self.runner.workspace.root, own_write=(self.scratch,))
        return Output("git", done.status, done.stdout, done.stderr)

    async def _compare(self, name: str) -> None:
        done = await self._git(_COMPARE, name)
        if done.status == _UNKNOWN:
            message = f"Git knows no revision {name[:100]!r}."
            raise Refusal("unknown_revision", message, "Give a branch, a tag or a commit, such as HEAD.")
        if done.status == _NO_REPOSITORY:
            message = f"`since` needs a git repository: {done.stderr.strip()[:300]}"
            raise Refusal("no_repository", message, "Leave `since` out.")
        if done.status:
            raise done.failure()
        fields = iter(done.stdout.split("\0"))
        self.tree = next(fields)
        self.changed = {path.rstrip("/") for path in iter(fields.__next__, "")}
        for status in iter(fields.__next__, ""):
            self.changed.add(path := next(fields))
            if status.startswith("R"):
                self.changed.add(new := next(fields))
                self.renamed[new] = path

    async def subject(self, packages: Iterable[Path]) -> Subject:
        """Writes the files out. `packages` are the folders that may hold a `node_modules`."""
        if (done := await self._git(_EXPORT, self.tree)).status:
            raise done.failure()
        root = self.scratch / "tree"
        await asyncio.to_thread(_link_modules, self.runner.workspace.root, root, packages)
        return Subject(Workspace.at(root), self.runner)


def _scratch(cache: Path) -> Path:
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    for left in cache.glob("revision-*"):  # Left by a host that was killed.
        with contextlib.suppress(OSError):
            if left.lstat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(left)
    return Path(tempfile.mkdtemp(prefix="revision-", dir=cache))


def _link_modules(checkout: Path, copy: Path, packages: Iterable[Path]) -> None:
    """Symlink each installed package. A package of the project itself must point into the copy."""
    if os.path.realpath(copy) != str(copy):
        raise Refusal("check_failed", "A program that git ran replaced the copy of the revision.")
    for package in packages:
        modules, linked = checkout / package / "node_modules", copy / package / "node_modules"
        if os.path.realpath(linked) != str(linked) or os.path.lexists(linked) or not linked.parent.is_dir():
            continue
        for module in (*modules.glob("[!@]*"), *modules.glob("@*/*")):
            real = Path(os.path.realpath(module))
            if real.is_relative_to(checkout) and "node_modules" not in real.relative_to(checkout).parts:
                real = copy / real.relative_to(checkout)
            (link := linked / module.relative_to(modules)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(real)
