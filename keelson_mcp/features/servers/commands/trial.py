"""Starts servers once to see whether they work, and proposes grants for what they were denied."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.server import Server
from keelson_mcp.guardian.denials.advice import program_folder
from keelson_mcp.guardian.launch import user_homes
from keelson_mcp.guardian.profile import within
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.variables import literal

AT_ONCE = 8
"""More starts than this would use up each other's `startup_timeout`."""
OTHER_PROJECT = "other_project"
"""The code of the refusal to start a server, since no project that has it is at hand."""


@contextlib.contextmanager
def trial(servers: Servers, server: Server, like: Caller) -> Iterator[Caller]:
    """A caller of its own, in a project that has the server. Its process is released afterwards."""
    caller = like.detached()
    caller.project = _project_for(servers, server, like)
    try:
        yield caller
    finally:
        server.release(caller)


def _project_for(servers: Servers, server: Server, like: Caller) -> Project | None:
    """The caller's project if it has the server, else the first of the entry's that does."""
    listed = (find_project(Path(folder).expanduser()) for folder in server.entry.projects or ())
    for project in chain([like.project], listed):
        if server in servers.of(replace(like, project=project)).values():
            return project
    if server.entry.url:
        return None  # Nothing runs in a project, and a login must work from any folder.
    message = f"This project does not have the server {server.key}, so it is not started here."
    raise Refusal(OTHER_PROJECT, message, "Do this from a project that has it.")


@contextlib.contextmanager
def in_own_project(servers: Servers, server: Server, operator: Caller) -> Iterator[Caller]:
    """The caller for whom a command starts the server: the operator if it has that, else a `trial`."""
    if server in servers.of(operator).values():
        yield operator
    else:
        with trial(servers, server, operator) as caller:
            yield caller


def declare(rib: Rib, core: Core, servers: Servers) -> None:
    @rib.tool(**OPERATOR | {"capabilities": ["execute"]})
    async def try_servers(ctx: RibContext, ids: list[str]) -> Json:
        """Start each server afresh. Gives `tools`, `error` or `not_tried`, and what it was denied."""
        return await try_all(ctx, servers, core.home, ids)


async def try_all(ctx: RibContext, servers: Servers, home: Home, ids: Sequence[str]) -> dict[str, Json]:
    tried: dict[str, Json] = {}
    limit = asyncio.Semaphore(AT_ONCE)

    async def report(id: str) -> None:
        async with limit:
            tried[id] = await _try(servers, servers.get(id), ctx.caller, home)
        states = {"not_tried": "is not tried", "error": "failed", "denied": "needs more"}
        state = next((words for key, words in states.items() if tried[id].get(key)), "works")
        ctx.progress(len(tried), len(ids), f"{id} {state}")

    if ids:
        ctx.progress(0, len(ids), f"Starting {', '.join(ids)}")
    await asyncio.gather(*map(report, ids))
    return {id: tried[id] for id in ids}


async def _try(servers: Servers, server: Server, operator: Caller, home: Home) -> Json:
    outcome: Json
    try:
        with trial(servers, server, operator) as caller:
            outcome = {"tools": list(await server.restart(caller))}
    except Refusal as failure:
        if failure.code == OTHER_PROJECT:
            return {"not_tried": failure.message, "denied": [], "proposed": []}
        outcome = {"error": str(failure), "code": failure.code}
    denied = server.permissions.waiting(caller)
    proposed = await asyncio.to_thread(_proposals, server, denied, caller, home) if denied else []
    return outcome | {"denied": denied, "proposed": proposed}


def _proposals(server: Server, denied: list[Json], caller: Caller, home: Home) -> list[Json]:
    """Propose only ordinary paths and the project. The operator must grant credentials by name."""
    from keelson_mcp.features.servers.proposals.credential_paths import pointers
    from keelson_mcp.features.servers.proposals.entry_builder import EntryBuilder

    builder = EntryBuilder.for_caller(server.entry, server.key, caller, home)
    credentials = [os.path.realpath(pointer.path) for pointer in pointers(builder)]
    user_home = str(user_homes(caller.env)[0])
    proposals: dict[tuple[str, str], Json] = {}
    for row in denied:
        path = row["path"]
        if row["kind"] not in ("ordinary", "project") or any(
            within(each, path) or within(path, each) for each in credentials
        ):
            continue
        option, place, *_ = row["options"]
        access, kind = option[2:], row["kind"]
        own = _own_folder(server.id, path, user_home) if kind == "ordinary" else None
        if own and not any(within(each, own) for each in (*credentials, str(builder.folder))):
            access, place, kind = "write", literal(own), "own"
        proposal = {"access": access, "path": place, "kind": kind, "what": row["what"]}
        proposals.setdefault((access, place), proposal)
    return list(proposals.values())


def _own_folder(id: str, path: str, user_home: str) -> str | None:
    """The folder in the user's home that holds `path`, if it is named like the server.

    The server keeps its data there, so it would soon ask to write.
    """
    if not path.startswith(f"{user_home}/"):
        return None
    top = f"{user_home}/{path[len(user_home) + 1 :].partition('/')[0]}"
    folder = program_folder(path, user_home) or top
    is_named = _letters(os.path.basename(folder)) == _letters(id) != ""
    return folder if is_named and os.path.isdir(folder) else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]|mcp|server", "", name.lower())
