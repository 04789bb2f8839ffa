"""The commands behind `keelson-mcp approval`."""

from datetime import UTC, datetime

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.feature import OPERATOR
from keelson_mcp.tools.policy.approvals import Approvals, Decision, PendingApproval


def declare(rib: Rib, approvals: Approvals) -> None:
    @rib.tool(read_only=True, **OPERATOR)
    async def approval_list(ctx: RibContext) -> Json:
        """List the calls that wait for an answer."""
        waiting = approvals.questions
        return {"approvals": [vars(each) | {"expires": _expiry(each), "text": each.text} for each in waiting]}

    @rib.tool(**OPERATOR)
    async def approval_resolve(ctx: RibContext, id: str, decision: Decision, reason: str = "") -> Json:
        """Let a waiting call run, or deny it."""
        pending = approvals.resolve(id, decision, ctx.caller.actor, reason)
        return {"id": pending.id, "tool": pending.tool, "decision": decision}


def _expiry(pending: PendingApproval) -> str:
    return datetime.fromtimestamp(pending.expires, UTC).isoformat(timespec="seconds")
