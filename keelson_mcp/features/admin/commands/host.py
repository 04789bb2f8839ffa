"""The tool `mcp__host__status`, and the operator's commands on the host itself."""

from typing import Any

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.status import report


def declare(rib: Rib, core: Core) -> None:
    @rib.tool(read_only=True)
    async def status(ctx: RibContext) -> dict[str, Any]:
        """Show each server behind keelson-mcp: its state, its last error, and what its sandbox enforces."""
        return await report(core, ctx.caller)

    @rib.tool(read_only=True, **OPERATOR)
    async def overview(ctx: RibContext) -> Any:
        """The status report as an operator command, which neither a policy nor a full disk can block."""
        return await report(core, ctx.caller)

    @rib.tool(operator_only=True, read_only=True)
    async def config_error(ctx: RibContext) -> Any:
        """Say why the last edit of the config is not in force. This is much cheaper than the report."""
        return {"error": core.settings.error and str(core.settings.error)}

    @rib.tool(operator_only=True, traits=["uses_reserve"])
    async def stop(ctx: RibContext) -> None:
        """Stop the host."""
        core.stopping.set()

    @rib.tool(operator_only=True, read_only=True)
    async def stop_unrecorded(ctx: RibContext) -> None:
        """Stop a host that cannot write to its ledger, so that its database can be repaired."""
        if not core.ledger.fault:
            raise Refusal("bad_arguments", "The ledger can record this.", "Run `keelson-mcp stop`.")
        core.stopping.set()
