"""The Approvals page: all that waits for the operator. `page_views` builds what it shows."""

import time
from typing import Any

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.feature import OPERATOR, Features
from keelson_mcp.tools.policy.approvals import Approvals

_KEY = "rib:host:approvals"


def declare(rib: Rib, approvals: Approvals, features: Features) -> None:
    waiting = rib.block("approvals", title="Approvals", follows=_KEY)
    # This block is on no surface, so its actions appear only on the cards that name them.
    answers = rib.block("answers", title="Answers")
    rib.surface("approvals", waiting, title="Approvals")

    @rib.snapshot(_KEY, every=0.5)
    async def changes(ctx: RibContext) -> list[int]:
        """Only numbers, since MCP clients can read any snapshot. Other features are asked each second."""
        return [approvals.changes, int(time.time())]

    @waiting.read(**OPERATOR)
    async def read(ctx: RibContext) -> Any:
        from keelson_mcp.features.approvals import page_views

        others = {title: cards for each in features for title, cards in each.waiting(ctx.caller).items()}
        return page_views.board(approvals.questions, others)

    @answers.action(title="Approve", consequence="The call runs, once, with these arguments.", **OPERATOR)
    async def approve(ctx: RibContext, id: str) -> None:
        approvals.resolve(id, "approve", ctx.caller.actor)

    @answers.action(
        title="Reject", consequence="The call is denied. Its caller is told the reason.", **OPERATOR
    )
    async def reject(ctx: RibContext, id: str, reason: str = "") -> None:
        approvals.resolve(id, "reject", ctx.caller.actor, reason)
