"""Reuses another project's catalog for a project in which the server has not run yet.

Definitions are always reused. Resources and instructions may describe a project's files, so they are reused
only if the server could not read that project, or gave the same ones in two projects.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from keelson_mcp.contract.json import decode, encode
from keelson_mcp.features.servers.catalog.store import ServerCatalog
from keelson_mcp.settings.base import ServerSandboxSettings
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import variables


def borrow(entry: ServerEntry, others: Mapping[str, ServerCatalog], project: str) -> ServerCatalog | None:
    """`others` is by project, the latest first. None if the server has to be started to be listed."""
    if not others:
        return None
    (source, latest), *earlier = others.items()
    catalog = latest
    if _may_depend_on(entry, Path(_folder(source))):
        second = earlier[0][1] if earlier else ServerCatalog()
        same = set(map(encode, second.resources))
        catalog = replace(latest, resources=[item for item in latest.resources if encode(item) in same])
        if latest.about.get("instructions") != second.about.get("instructions"):
            catalog = replace(catalog, about=latest.about | {"instructions": None})
    if catalog != latest and not catalog.tools:
        return None  # No call would start it, so the rest would never be listed.
    return moved(catalog, source, project)


def _folder(project: str) -> str:
    return project.removesuffix("/.git")


def _may_depend_on(entry: ServerEntry, folder: Path) -> bool:
    if any(v.kind in ("project", "env") for template in entry.templates() for v in variables(template)):
        return True
    if entry.url:
        return False
    sandbox = entry.sandbox
    if sandbox is None or (isinstance(sandbox, ServerSandboxSettings) and sandbox.projects):
        return True
    grants = (grant for grant in (*sandbox.read, *sandbox.write) if not grant.startswith("${home}"))
    return any(
        not os.path.isabs(path) or _overlap(Path(os.path.realpath(path)), folder)
        for path in map(os.path.expanduser, grants)
    )


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def moved(catalog: ServerCatalog, source: str, project: str) -> ServerCatalog:
    """The catalog, with the source project's folder replaced by the new project's."""
    old, new = _folder(source), _folder(project)
    if not old or Path(os.path.expanduser("~")).is_relative_to(old):
        return catalog  # A path in the home is the same for every project.
    named = re.compile(rb"(?<![\w.-])%b(?![\w-]|\.\w)" % re.escape(encode(old)[1:-1]))
    return ServerCatalog(**decode(named.sub(lambda _: encode(new or ".")[1:-1], encode(vars(catalog)))))
