"""What every check is, wherever its work is done."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.quality import Diagnostic
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.checks.run_linter import LinterRunner

Found = Sequence[Diagnostic | Refusal]
"""A refusal among them is of one file or folder, and the rest were checked."""
OF_ONE_FILE = {"unparsable_file", "parser_failed", "too_large", "bad_file"}
"""The codes of the refusals that leave only one file unchecked."""


def of_many(refusal: Refusal) -> Refusal:
    """For a check that stopped at it, whatever the cause."""
    return (
        Refusal("check_failed", refusal.message, refusal.remedy) if refusal.code in OF_ONE_FILE else refusal
    )


class CheckAdvice(Diagnostic):
    """A finding of a hard check that the project's own config makes a mere warning."""


@dataclass(frozen=True)
class Subject:
    """The files under check: the working tree, or a copy of it at a revision."""

    workspace: Workspace
    confined: LinterRunner

    @property
    def is_copy(self) -> bool:
        return self.workspace.root != self.confined.workspace.root

    def lines(self, path: str) -> list[str]:
        return self.workspace.read(path).decode("utf-8-sig", "replace").split("\n")


@dataclass(frozen=True)
class Check:
    id: str
    suffixes: tuple[str, ...]
    """Those of its languages."""
    hard: bool
    run: Callable[[Subject, list[str]], Awaitable[Found]]
    far_reaching: bool = False
    """A change to one file can make it fault another."""
    configured: Callable[[Subject, list[str]], list[str]] | None = None
    """Of some files, those that it checks without being named. By default, all."""
    condense: Callable[[list[Diagnostic]], list[Diagnostic]] | None = None
    """Drops the findings that repeat an earlier one."""
