"""Makes and removes a git worktree.

A repository's hooks, filters and install scripts run in these steps, so they run in the sandbox of the
worktree itself. The host only makes and removes the empty folder.
"""

import contextlib
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.workspace.shell import CommandOutcome, Shell
from keelson_mcp.ledger.chain import printable
from keelson_mcp.system import nofollow

FOLDER = ".worktrees"
_GIT_SECONDS, _INSTALL_SECONDS = 600, 900
# For each ecosystem, the first lock file that is there. None of these commands changes it.
_INSTALLERS = (
    {
        "bun.lock": "bun install --frozen-lockfile",
        "bun.lockb": "bun install --frozen-lockfile",
        "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
        "yarn.lock": "yarn install --frozen-lockfile",
        "package-lock.json": "npm ci --no-audit --no-fund",
    },
    {"uv.lock": "uv sync --frozen"},
)
_REBUILT = ("node_modules", ".venv", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")
"""Ignored folders that are safe to delete, because tools recreate them."""
_IGNORE_MODULES = (
    "[ ! -d node_modules ] || git check-ignore -q node_modules || echo '*' >node_modules/.gitignore"
)


def slug(text: str) -> str:
    """Text as one part of a branch's or a folder's name."""
    return re.sub(r"[^\w-]+", "-", text, flags=re.ASCII)[:48].strip("-") or "work"


@dataclass(frozen=True)
class GitWorktree:
    checkout: Path
    """The checkout that it was created from, and is inside."""
    name: str
    branch: str

    @property
    def path(self) -> Path:
        return self.checkout / FOLDER / self.name

    def make_folder(self, umask: int | None) -> None:
        """Earlier runs could write the checkout, so no link in it is followed."""
        try:
            with nofollow.folder(self.path.parent, self.checkout, create=True, umask=umask) as parent:
                with contextlib.suppress(FileExistsError):
                    ignore = nofollow.make_file(parent, ".gitignore", umask)
                    with open(ignore, "w") as file:
                        file.write("*\n")
                nofollow.make_folder(parent, self.name, umask)
        except OSError as error:
            remedy = f"Check that {self.path.parent} is a folder that you can write, and no link."
            raise self._creation_failed(error.strerror or "", remedy) from error

    def remove_folder(self) -> None:
        """Remove the folder if it is empty."""
        if os.path.realpath(self.path) == str(self.path):
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    async def has_branch(self, shell: Shell) -> bool:
        return (await self._git(shell, "show-ref", "--verify", f"refs/heads/{self.branch}")).succeeded

    async def add(self, shell: Shell, *, new_branch: bool) -> None:
        """Check it out, from the checkout's HEAD if the branch is new."""
        valid = await self._git(shell, "check-ref-format", f"refs/heads/{self.branch}")
        if self.branch.startswith("-") or not valid.succeeded:
            raise self._creation_failed(f"{self.branch!r} cannot be a branch's name", "Choose another.")
        if new_branch and await self.has_branch(shell):
            raise self._creation_failed(
                f"the branch {self.branch} exists", "Put {run_id_short} in `worktree.branch`."
            )
        where = ("-b", self.branch, str(self.path), "HEAD") if new_branch else (str(self.path), self.branch)
        if not (added := await self._git(shell, "worktree", "add", "--quiet", *where)).succeeded:
            await self.remove(shell, own_branch=new_branch)  # A hook fails only after the checkout.
            raise self._creation_failed(_cause(added), "Correct that; a new repository needs a first commit.")

    async def install(self, shell: Shell) -> list[str]:
        """Install what its lock files name, and say what could not be."""
        notes = []
        for installers in _INSTALLERS:
            commands = (command for lock, command in installers.items() if os.path.exists(self.path / lock))
            if command := next(commands, None):
                script = f"{command} >&2; status=$?; {_IGNORE_MODULES}; exit $status"
                done = await shell.run(("bash", "-c", script), self.path, _INSTALL_SECONDS)
                if not done.succeeded:
                    notes.append(
                        f"Dependencies are missing in {self.path}: `{command}` failed: {_cause(done)}."
                    )
        return notes

    async def empty(self, shell: Shell) -> None:
        """Git locks a worktree until it is checked out, and cannot remove one that lacks its `.git`."""
        await shell.run(("find", str(self.path), "-mindepth", "1", "-delete"), self.checkout, _GIT_SECONDS)
        self.remove_folder()
        await self._git(shell, "worktree", "unlock", str(self.path))

    async def remove(
        self, shell: Shell, *, own_branch: bool, keep_ignored: bool = False
    ) -> tuple[bool, list[str]]:
        """Return whether the worktree was released, and notes on what was kept.

        With `keep_ignored`, a worktree that has git-ignored files stays in place, detached from its branch.
        """
        checked_out, notes = os.path.lexists(self.path / ".git"), []
        if checked_out and (reason := await self._reason_to_keep(shell)):
            return False, [f"The worktree {self.path} is kept: {reason}."]
        if checked_out and keep_ignored and (made := await self._delete_rebuilt(shell)):
            await self._inside(shell, "update-ref", "--no-deref", "HEAD", "HEAD")
            listed = ", ".join(made[:5]) + (f" and {len(made) - 5} more" if made[5:] else "")
            notes.append(f"The worktree {self.path} is kept until it is pruned, as git ignores {listed}.")
        else:
            # Git empties the folder and forgets it, then fails to remove it, having no right to its parent.
            removed = await self._git(shell, "worktree", "remove", str(self.path))
            self.remove_folder()
            if os.path.lexists(self.path):
                return False, [f"The worktree {self.path} is kept: {_cause(removed)}."]
        return True, notes + (await self._drop_branch(shell) if own_branch else [])

    async def is_detached(self, shell: Shell) -> bool:
        head = await self._inside(shell, "symbolic-ref", "--quiet", "HEAD")
        return head.ending == "exited" and head.status == 1

    async def attach(self, shell: Shell) -> None:
        """Switch a worktree that was kept for its ignored files back to its branch."""
        new = () if await self.has_branch(shell) else ("--create",)
        if not (switched := await self._inside(shell, "switch", "--quiet", *new, self.branch)).succeeded:
            raise self._creation_failed(_cause(switched), "Correct that, and resume again.")

    async def _delete_rebuilt(self, shell: Shell) -> list[str]:
        """Delete the ignored folders that tools make again, and return the other ignored paths."""
        how = ("--porcelain", "-z", "--ignored=matching", "--untracked-files=normal")
        if not (status := await self._inside(shell, "status", *how)).succeeded:
            raise Refusal("worktree_failed", f"Its ignored files cannot be listed: {_cause(status)}.")
        made, rebuilt = [], set()
        lines = os.fsdecode(bytes(status.stdout)).split("\0")
        for path in (line[3:] for line in lines if line.startswith("!! ")):
            parts = Path(path).parts
            if depth := next((n for n, part in enumerate(parts, 1) if part in _REBUILT), None):
                rebuilt.add(os.path.join(*parts[:depth]))
            else:
                made.append(printable(path))
        if made and rebuilt:
            await self._inside(shell, "--literal-pathspecs", "clean", "-dfxq", "--", *sorted(rebuilt))
        return made

    async def _drop_branch(self, shell: Shell) -> list[str]:
        if not await self.has_branch(shell):
            return []
        others = ("--not", f"--exclude={self.branch}", "--branches", "--")
        own = await self._git(shell, "rev-list", "-1", f"refs/heads/{self.branch}", *others)
        if own.stdout or not own.succeeded:
            return [f"The branch {self.branch} is kept: it has commits that are not merged."]
        deleted = await self._git(shell, "branch", "-D", self.branch)
        return [] if deleted.succeeded else [f"The branch {self.branch} is kept: {_cause(deleted)}."]

    async def _reason_to_keep(self, shell: Shell) -> str | None:
        see = f"git -C {shlex.quote(str(self.path))}"
        if any((self.path / FOLDER).glob("*/.git")):
            return f"other worktrees lie in its {FOLDER}"
        thorough = ("--porcelain", "--untracked-files=normal", "--ignore-submodules=none")
        status = await self._inside(shell, "status", *thorough)
        if status.stdout:
            return f"it has uncommitted work; see `{see} status`"
        unbranched = await self._inside(
            shell, "rev-list", "-1", "HEAD", "--not", "--branches", "--remotes", "--"
        )
        if unbranched.stdout:
            return f"it has commits that are on no branch; see `{see} log`"
        return next((_cause(done) for done in (status, unbranched) if not done.succeeded), None)

    async def _git(self, shell: Shell, *words: str) -> CommandOutcome:
        return await shell.run(("git", *words), self.checkout, _GIT_SECONDS)

    async def _inside(self, shell: Shell, *words: str) -> CommandOutcome:
        return await self._git(shell, "-C", str(self.path), *words)

    def _creation_failed(self, cause: str, remedy: str) -> Refusal:
        return Refusal("worktree_failed", f"The worktree {self.path} could not be made: {cause}.", remedy)


def _cause(outcome: CommandOutcome) -> str:
    if outcome.ending != "exited":
        return f"the command {outcome.ending.replace('_', ' ').replace('lost', 'was killed')}"
    # Whole lines, so that masking still finds a secret in them.
    lines = outcome.stderr.decode(errors="replace").strip().splitlines()[-8:]
    return "\n".join(lines).removesuffix(".") or f"exit code {outcome.status}"
