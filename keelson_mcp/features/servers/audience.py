"""Decides which callers have a server, and which of its tools are denied to them."""

import re
from fnmatch import fnmatchcase

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.tool import Spec
from keelson_mcp.projects.detect import is_among
from keelson_mcp.settings.servers import ServerEntry


def serves_project(entry: ServerEntry, project: Project | None) -> bool:
    if project is None:  # Such a client may be working anywhere.
        return entry.projects is None and not entry.except_projects
    is_listed = entry.projects is None or is_among(project, entry.projects)
    return is_listed and not is_among(project, entry.except_projects)


def denies(entry: ServerEntry, spec: Spec, caller: Caller) -> bool:
    """Whether the entry's `deny` covers a tool, by its own name or the host's. It binds only agents' work."""
    if not entry.deny or not any(actor.startswith("client:") for actor in caller.chain):
        return False
    own, hosted = spec.definition["name"], (spec.name, spec.former_name or spec.name)
    in_claude = re.sub(r"[^A-Za-z0-9_-]", "_", own)
    spellings = {own, in_claude, *(name.split("__", 2)[2] for name in hosted)}
    return any(
        caller.agent not in deny.except_agents
        and any(fnmatchcase(name, pattern) for name in spellings for pattern in deny.tools)
        and (deny.projects is None or caller.project is None or is_among(caller.project, deny.projects))
        for deny in entry.deny
    )
