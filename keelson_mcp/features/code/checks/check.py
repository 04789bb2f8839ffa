"""The types that every check shares."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.code_checks import Diagnostic
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.checks.run_linter import LinterRunner

Found = Sequence[Diagnostic | Refusal]
"""A refusal among them applies to one file or folder. The rest were checked."""
PER_FILE_CODES = {"unparsable_file", "parser_failed", "too_large", "bad_file"}
"""The codes of the refusals that leave only one file unchecked."""


def as_check_failure(refusal: Refusal) -> Refusal:
    """The refusal for a check that stopped altogether, even if one file was the cause."""
    return (
        Refusal("check_failed", refusal.message, refusal.remedy)
        if refusal.code in PER_FILE_CODES
        else refusal
    )


class CheckAdvice(Diagnostic):
    """A finding of a hard check that the project's own config makes a mere warning."""


@dataclass(frozen=True)
class Subject:
    """The files under check: the working tree, or a copy of it at a revision."""

    workspace: Workspace
    runner: LinterRunner

    @property
    def is_copy(self) -> bool:
        return self.workspace.root != self.runner.workspace.root

    def lines(self, path: str) -> list[str]:
        return self.workspace.read(path).decode("utf-8-sig", "replace").split("\n")


@dataclass(frozen=True)
class Check:
    id: str
    suffixes: tuple[str, ...]
    """The suffixes of the files that it checks."""
    hard: bool
    run: Callable[[Subject, list[str]], Awaitable[Found]]
    cross_file: bool = False
    """A change to one file can cause a finding in another."""
    configured: Callable[[Subject, list[str]], list[str]] | None = None
    """Selects the files that it checks when it is not asked for by name. By default, all."""
    condense: Callable[[list[Diagnostic]], list[Diagnostic]] | None = None
    """Drops the findings that repeat an earlier one."""
