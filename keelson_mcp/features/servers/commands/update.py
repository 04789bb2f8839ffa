"""The commands that update a server, and that review and accept its changed tools."""

import contextlib
from dataclasses import replace

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.progress import WAITING
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers.catalog.changes import changes
from keelson_mcp.features.servers.catalog.pins import Definitions, defined
from keelson_mcp.features.servers.commands.trial import in_own_project
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.health import Health
from keelson_mcp.features.servers.instance import Instance
from keelson_mcp.features.servers.local.packages.installs import Install, InstallChange
from keelson_mcp.features.servers.local.packages.target import PackageTarget
from keelson_mcp.features.servers.server import Server
from keelson_mcp.system.tasks import Tasks


def declare(rib: Rib, core: Core, servers: Servers) -> None:
    pins, installs = servers.shared.pins, servers.shared.installs

    async def pending(id: str, caller: Caller) -> tuple[Server, dict[str, Definitions], list[Json]]:
        server = servers.current(id, caller)
        if server.entry.pin:
            with in_own_project(servers, server, caller) as own:
                await server.load(own)
        held, found = server.withheld(caller), list[Json]()
        for project, new in held.items():
            old = {name: d for name, d in pins.accepted(server.key, project).items() if name in new}
            found += [change for change in changes(old, new) if change not in found]
        recorded = [change for change in server.changes.unreviewed() if change not in found]
        return server, held, recorded + found

    @rib.tool(**OPERATOR | {"capabilities": ["execute", "network"]})
    async def update_server(ctx: RibContext, id: str) -> Json:
        """Fetch the newest allowed version of a server's package, and say how its tools changed."""
        WAITING.set(ctx.call.channel)
        server = servers.current(id, ctx.caller)
        with in_own_project(servers, server, ctx.caller) as caller:
            return {"id": id} | await update(server, caller)

    async def update(server: Server, caller: Caller) -> Json:
        if not server.entry.enabled:
            await server.load(caller)
        target = await server.target(caller)
        package = target if isinstance(target, PackageTarget) else None
        old = installs.current(server.key)
        if package and old and old.request == package.command.request.digest:
            with contextlib.suppress(Refusal):  # An update may fix a server that will not start.
                await server.load(caller)
        before, report = defined(server.listing(caller)), None
        if package:
            change = await _update(server, package)
            report = {
                "old": change.old.versions if change.old else None,
                "new": change.new.versions,
                "carried": change.carried,
            }
            server.forget()
        else:
            await server.restart(caller)
        listing = await server.load(caller)
        found = changes(before, defined(listing))
        server.changes.mark_reviewed(found)
        return {
            "package": report,
            "tools": list(listing.tools),
            "changes": found,
            "withheld": server.describe(caller)["withheld"],
        }

    @rib.tool(**OPERATOR | {"capabilities": ["execute"]})
    async def review_tools(ctx: RibContext, id: str) -> Json:
        """How a server's tools have changed since they were last accepted."""
        _, _, found = await pending(id, ctx.caller)
        return {"id": id, "changes": found}

    @rib.tool(**OPERATOR | {"capabilities": ["execute"]})
    async def accept_tools(ctx: RibContext, id: str) -> Json:
        """Accept a server's changed tools as they were last seen. It fetches nothing newer."""
        server, held, found = await pending(id, ctx.caller)
        if not (found or server.entry.pin):
            remedy = f"Add `pin = true` to [servers.{server.id}] to have changed tools withheld."
            raise Refusal("not_pinned", f"The server {id} is not pinned, and no tool has changed.", remedy)
        server.changes.mark_reviewed(found)
        for project, definitions in held.items():
            pins.accept(server.key, project, definitions.values())
        for other in servers:
            if other.key == server.key:
                other.reapply_pins()
        return {"id": id, "changes": found}


async def _update(server: Server, target: PackageTarget) -> InstallChange:
    async def trial(candidate: Install) -> None:
        tasks, tried = Tasks(), replace(target, candidate=candidate)
        instance = Instance(server.id, server.key, server.entry, tried, Health(), tasks, lambda found: None)
        try:
            await instance.start(prefer_stateless=False)
        except Refusal as failure:
            if (old := target.installs.current(server.key)) is None:
                raise
            message = f"{_named(candidate)} would not start, so {server.key} stays at {_named(old)}."
            raise Refusal("update_failed", f"{message}\n{failure.message}", failure.remedy) from None
        finally:
            await instance.stop()
            await tasks.close()

    return await target.installs.update(target.child, target.command.request, server.stop_when_idle, trial)


def _named(install: Install) -> str:
    return ", ".join(f"{name} {version}" for name, version in install.versions.items())
