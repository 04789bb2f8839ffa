"""Saving a workflow. What an agent saves lies apart from the user's files, and counts in its project only."""

import re
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.catalog import WorkflowCatalog, WorkflowEntry
from keelson_mcp.features.workflows.format.problems import invalid
from keelson_mcp.guardian.inherited_limits import InheritedLimits


def save(
    catalog: WorkflowCatalog, caller: Caller, name: str, text: str, scope: str, overwrite: bool = False
) -> tuple[WorkflowEntry, Path | None]:
    """The new entry, and the file that keeps the text which it replaced. `scope` is the operator's choice."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise Refusal("bad_arguments", f"{name!r:.120} cannot name a file.", "Use a-z, 0-9 and hyphens.")
    project = caller.project
    kind, shelf = catalog.destination(scope if caller.is_operator else "agent", project)
    loaded = catalog.check(text, f"{name}.yaml", project)
    if loaded.workflow is None:
        raise invalid(loaded.errors)
    if loaded.name != name:
        raise Refusal("bad_arguments", f"The text's name is {loaded.name}, not {name}.", "Make them equal.")
    if kind == "agent" and (holder := catalog.holder(name, project)):
        message = f"{holder} has that name, and an agent's workflow cannot take its place."
        raise Refusal("workflow_exists", message, "Choose another name.")
    if kind == "agent" and loaded.workflow.agents_may_answer:
        message = "Only the user may let agents answer a workflow's approvals."
        raise Refusal("denied", message, "Leave out `agents_may_answer`.")
    there = catalog.files_on(kind, shelf)
    same = [file for file, entry in there.items() if entry.name == name]
    file = min(same, key=lambda file: Path(file).stem != name, default=f"{name}.yaml")
    if file in there and there[file].name != name:
        message = f"{there[file].path} holds another workflow, {there[file].name}."
        raise Refusal("workflow_exists", message, "Choose another name.")
    umask = InheritedLimits.of(caller.env).umask
    replaced = shelf.write(file, text, replaced=catalog.replaced if overwrite else None, umask=umask)
    return WorkflowEntry(
        name, kind, str(shelf.folder / file), text, loaded.workflow, (), loaded.warnings
    ), replaced
