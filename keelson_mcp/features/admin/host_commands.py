"""The tool `mcp__host__status`, and the operator's commands on the host itself."""

from typing import Any

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.core import Core
from keelson_mcp.status import report


def declare(rib: Rib, core: Core) -> None:
    @rib.tool(read_only=True)
    async def status(ctx: RibContext) -> dict[str, Any]:
        """Show each server behind keelson-mcp: its state, its last error, and what its sandbox enforces."""
        return await report(core, ctx.caller)

    @rib.tool(operator_only=True, read_only=True, max_output=MAX_MESSAGE_BYTES)
    async def overview(ctx: RibContext) -> Any:
        """The same report as an act, which no policy and no full disk can keep from the operator."""
        return await report(core, ctx.caller)

    @rib.tool(operator_only=True, read_only=True)
    async def config_error(ctx: RibContext) -> Any:
        """Why the last edit of the config is not in force. Unlike the report, it costs next to nothing."""
        return {"error": core.settings.error and str(core.settings.error)}

    @rib.tool(operator_only=True, traits=["uses_reserve"])
    async def stop(ctx: RibContext) -> None:
        """Stop the host."""
        core.stopping.set()

    @rib.tool(operator_only=True, read_only=True)
    async def stop_unrecorded(ctx: RibContext) -> None:
        """Stop a host whose ledger takes no row, as a signal would. Mending a database begins with that."""
        if not core.ledger.fault:
            raise Refusal("bad_arguments", "The ledger can record this.", "Run `keelson-mcp stop`.")
        core.stopping.set()
