"""One call of `check`: which checks run on which files, and which of their findings are new."""

import asyncio
import os
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path

from keelson_mcp.code.files.listing import INSTALLED
from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages.registry import suffix_of
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.features.code.checks.check import Check, Subject
from keelson_mcp.features.code.checks.new_findings import introduced
from keelson_mcp.features.code.checks.outcomes import MAX_MESSAGE, CheckOutcome, report
from keelson_mcp.features.code.checks.revision import Revision


async def check(
    subject: Subject, catalog: list[Check], paths: Sequence[str], ids: Sequence[str], since: str
) -> Json:
    known = list(dict.fromkeys(each.id for each in catalog))
    if unknown := [id for id in ids if id not in known]:
        remedy = f"{nearest(unknown[0], known)} The checks are {', '.join(known)}.".strip()
        raise Refusal("unknown_check", f"There is no check {unknown[0][:100]!r}.", remedy)
    checks = [each for each in catalog if each.id in ids or not ids]
    files = await asyncio.to_thread(_files, subject.workspace, paths or ["."])
    withheld = sum(
        any(suffix_of(file) in each.suffixes for each in checks) for file in subject.workspace.withheld
    )
    if not since:
        return report(await _run(subject, checks, files, files, named=bool(ids)), withheld)
    async with Revision.open(subject.runner, since) as revision:
        changed = list(filter(revision.touches, files))
        outcomes = await _run(subject, checks, changed, files if revision.changed else [], named=bool(ids))
        if with_findings := [outcome for outcome in outcomes if outcome.diagnostics]:
            packages = {Path(), *(Path(file).parent for file in files if file.endswith("/package.json"))}
            packages |= {folder for path in paths for folder in _above(subject.workspace, path)}
            then = await revision.subject(packages)
            await _run_all(_keep_new(outcome, subject, then, revision) for outcome in with_findings)
        return report(outcomes, withheld)


def _above(workspace: Workspace, path: str) -> list[Path]:
    named = Path(workspace.name(workspace.resolve(path)))
    return [named, *named.parents]


def _files(workspace: Workspace, paths: Sequence[str]) -> list[str]:
    found: set[str] = set()
    for path in paths:
        if not (real := workspace.resolve(path)).is_relative_to(workspace.root):
            raise Refusal("outside_project", f"{path} is not in the project.", "Name a path inside it.")
        if not os.path.exists(real):
            raise Refusal("unknown_file", f"There is no file or folder {path}.", "Correct `paths`.")
        if not os.path.isdir(real):
            found.add(workspace.name(real))
            continue
        skipped = INSTALLED.difference(real.relative_to(workspace.root).parts)
        found.update(file for file in workspace.files(path) if skipped.isdisjoint(file.split("/")))
    return sorted(found)


def _applicable(check: Check, subject: Subject, files: Iterable[str], named: bool) -> list[str]:
    own = [file for file in files if suffix_of(file) in check.suffixes]
    return own if named or check.configured is None else check.configured(subject, own)


async def _run(
    subject: Subject, checks: list[Check], files: list[str], all_files: list[str], *, named: bool
) -> list[CheckOutcome]:
    def plan() -> list[CheckOutcome]:
        return [
            CheckOutcome(c, _applicable(c, subject, all_files if c.cross_file else files, named))
            for c in checks
        ]

    outcomes = [outcome for outcome in await asyncio.to_thread(plan) if outcome.files]
    await _run_all(outcome.run(subject) for outcome in outcomes)
    return outcomes


async def _run_all(works: Iterable[Coroutine[None, None, object]]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _keep_new(outcome: CheckOutcome, now: Subject, then: Subject, revision: Revision) -> None:
    """Drop the findings that the revision already had. If it cannot be checked, all count as new."""
    names = {revision.renamed.get(file, file) for file in outcome.files} | revision.changed

    def existing() -> list[str]:
        root = then.workspace.root
        present = (n for n in sorted(names) if os.path.isfile(root / n) and not os.path.islink(root / n))
        allowed = (name for name in present if not now.workspace.withholds(name))
        return _applicable(outcome.check, then, allowed, named=True)

    earlier = await CheckOutcome(outcome.check, await asyncio.to_thread(existing)).run(then)
    if earlier.refusals:
        cause = earlier.refusals[0].message[:MAX_MESSAGE]
        outcome.note = f"Some findings of {outcome.check.id} may be old. At the revision: {cause}"

    def compare() -> list[int]:
        lines, old_lines = (
            {path: subject.lines(path) for path in {each.path for each in found.diagnostics}}
            for subject, found in ((now, outcome), (then, earlier))
        )
        return introduced(outcome.diagnostics, earlier.diagnostics, lines, old_lines, revision.renamed)

    new = [outcome.diagnostics[at] for at in await asyncio.to_thread(compare)]
    outcome.diagnostics = sorted(new, key=lambda each: not revision.touches(each.path))
