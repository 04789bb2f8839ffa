"""The outcome of each check, and the report that combines them."""

from collections import Counter
from dataclasses import dataclass, field, fields

from keelson_mcp.contract.code_checks import MAX_EVIDENCE, Diagnostic
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.checks.check import (
    PER_FILE_CODES,
    Check,
    CheckAdvice,
    Subject,
    as_check_failure,
)

MAX_DIAGNOSTICS = 40
MAX_REFUSALS = 10
MAX_MESSAGE = 500


@dataclass
class CheckOutcome:
    check: Check
    files: list[str]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    note: str = ""

    @property
    def has_run(self) -> bool:
        """Whether it checked some of its files."""
        return len(self.refusals) < len(self.files) and all(r.code in PER_FILE_CODES for r in self.refusals)

    async def run(self, subject: Subject) -> "CheckOutcome":
        try:
            found = await self.check.run(subject, self.files) if self.files else []
        except Refusal as refusal:
            found = [as_check_failure(refusal)]
        self.diagnostics = [each for each in found if isinstance(each, Diagnostic)]
        self.refusals = [each for each in found if isinstance(each, Refusal)]
        return self


def report(outcomes: list[CheckOutcome], withheld: int) -> Json:
    """What could not be checked is never a pass. A file that cannot be read costs only that file."""
    found = [
        (outcome.check.hard and not isinstance(each, CheckAdvice), outcome.check.id, each)
        for outcome in outcomes
        for each in (outcome.check.condense or list)(outcome.diagnostics)
    ]
    found.sort(key=lambda row: (not row[0], row[2].path, row[2].line, row[2].column))
    refused = [(outcome.check.id, refusal) for outcome in outcomes for refusal in outcome.refusals]
    failed = any(hard for hard, _, _ in found)
    ran = {outcome.check.id: 0 for outcome in outcomes if outcome.diagnostics or outcome.has_run}
    if refused and not failed and not (ran and all(r.code in PER_FILE_CODES for _, r in refused)):
        raise _joined(refused)
    ran |= Counter(id for _, id, _ in found)
    notes = [outcome.note for outcome in outcomes if outcome.note and outcome.diagnostics]
    if withheld:
        notes.append(f"The policy withholds {withheld} of the files, which were not checked.")
    if len(found) > MAX_DIAGNOSTICS:
        notes.append(
            f"These are {MAX_DIAGNOSTICS} of {len(found)}, hard ones first. Narrow `paths` or `checks`."
        )
    if len(refused) > MAX_REFUSALS:
        notes.append(f"These are {MAX_REFUSALS} of {len(refused)} refusals.")
    extras = {
        "refused": [{"check": id, "code": r.code, "message": str(r)} for id, r in refused[:MAX_REFUSALS]],
        "notes": notes,
    }
    status = "fail" if failed else "incomplete" if refused else "pass" if outcomes else "nothing_to_check"
    return {
        "status": status,
        "files": len({file for outcome in outcomes for file in outcome.files}),
        "ran": ran,
        **{key: value for key, value in extras.items() if value},
        "diagnostics": [_shown(*row) for row in found[:MAX_DIAGNOSTICS]],
    }


def _joined(refused: list[tuple[str, Refusal]]) -> Refusal:
    causes = [f"{id} could not run: {refusal.message}" for id, refusal in refused[:MAX_REFUSALS]]
    causes += [f"And {len(refused) - MAX_REFUSALS} more."] if len(refused) > MAX_REFUSALS else []
    _, first = refused[0]
    return Refusal(first.code, "\n".join(causes), first.remedy)


def _shown(hard: bool, id: str, found: Diagnostic) -> Json:
    limits = {"rule": 100, "message": MAX_MESSAGE, "evidence": 2 * MAX_EVIDENCE}
    cut = {key: f"{text[:n]}…" for key, n in limits.items() if len(text := getattr(found, key)) > n}
    return {"check": id, "hard": hard, **{f.name: getattr(found, f.name) for f in fields(Diagnostic)}, **cut}
