"""The host's account of itself, for agents and for the operator."""

import asyncio
import os
from dataclasses import asdict, dataclass
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.guardian import Guardian
from keelson_mcp.ribs.rack import Ribs
from keelson_mcp.servers.fleet import Servers
from keelson_mcp.settings.loader import Settings
from keelson_mcp.store.retention import Retention
from keelson_mcp.store.trust import Trust
from keelson_mcp.tools.telemetry import Telemetry
from keelson_mcp.version import VERSION


@dataclass
class Status:
    settings: Settings
    guardian: Guardian
    servers: Servers
    telemetry: Telemetry
    trust: Trust
    ribs: Ribs
    retention: Retention
    url: str | None = None
    url_error: str | None = None
    """Why there is no URL, unless `[http]` turns it off."""

    async def report(self, caller: Caller) -> Json:
        from keelson_mcp.clients import containers

        home, error = self.settings.home, self.settings.error
        own = self.servers.of(caller).values()
        return {
            "version": VERSION,
            "pid": os.getpid(),
            "url": self.url,
            "url_error": self.url_error,
            "home": str(home.root),
            "config": {"path": str(home.config), "error": error and str(error)},
            "kernel": asdict(await self.guardian.kernel()),
            "ledger": self.retention.describe(),
            "telemetry": self.telemetry.describe(),
            "project": self.trust.describe(caller.project),
            "servers": [
                server.describe(caller) | {"container": containers.describe(server, caller, home)}
                for server in self.servers
                if caller.is_operator or server in own
            ],
            "ribs": self.ribs.describe(caller),
        }


def declare(rib: Rib, state: Status, stopping: asyncio.Event) -> None:
    @rib.tool(read_only=True)
    async def status(ctx: RibContext) -> dict[str, Any]:
        """Show each server behind keelson-mcp: its state, its last error, and what its sandbox enforces."""
        return await state.report(ctx.caller)

    @rib.tool(operator_only=True, read_only=True, max_output=MAX_MESSAGE_BYTES)
    async def overview(ctx: RibContext) -> Any:
        """The same report as an act, which no policy and no full disk can keep from the operator."""
        return await state.report(ctx.caller)

    @rib.tool(operator_only=True, read_only=True)
    async def config_error(ctx: RibContext) -> Any:
        """Why the last edit of the config is not in force. Unlike the report, it costs next to nothing."""
        return {"error": state.settings.error and str(state.settings.error)}

    @rib.tool(operator_only=True)
    async def stop(ctx: RibContext) -> None:
        """Stop the host."""
        stopping.set()

    @rib.tool(operator_only=True, read_only=True)
    async def stop_unrecorded(ctx: RibContext) -> None:
        """Stop a host whose ledger takes no row, as a signal would. Mending a database begins with that."""
        if not state.retention.ledger.fault:
            raise Refusal("bad_arguments", "The ledger can record this.", "Run `keelson-mcp stop`.")
        stopping.set()
