"""Saves workflows. An agent's are stored apart from the user's files, and apply only in its project."""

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
    """Return the new entry and the backup of the text that it replaced. `scope` is for the operator."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise Refusal("bad_arguments", f"{name!r:.120} cannot name a file.", "Use a-z, 0-9 and hyphens.")
    project = caller.project
    kind, search_path = catalog.destination(scope if caller.is_operator else "agent", project)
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
    existing = catalog.entries_in(kind, search_path)
    same = [file for file, entry in existing.items() if entry.name == name]
    file = min(same, key=lambda file: Path(file).stem != name, default=f"{name}.yaml")
    if file in existing and existing[file].name != name:
        message = f"{existing[file].path} holds another workflow, {existing[file].name}."
        raise Refusal("workflow_exists", message, "Choose another name.")
    umask = InheritedLimits.of(caller.env).umask
    replaced = search_path.write(file, text, replaced=catalog.replaced if overwrite else None, umask=umask)
    entry = WorkflowEntry(
        name, kind, str(search_path.folder / file), text, loaded.workflow, (), loaded.warnings
    )
    return entry, replaced
