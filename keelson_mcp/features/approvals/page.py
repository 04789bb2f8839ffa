"""The Approvals page: a card for each waiting call, with its Approve and Reject actions."""

from datetime import UTC, datetime
from typing import Any

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.feature import OPERATOR
from keelson_mcp.tools.policy.approvals import Approvals, PendingApproval

_KEY = "rib:host:approvals"


def declare(rib: Rib, approvals: Approvals) -> None:
    waiting = rib.block("approvals", title="Approvals", follows=_KEY)
    # This block is on no surface, so its actions appear only on the cards that name them.
    answers = rib.block("answers", title="Answers")
    rib.surface("approvals", waiting, title="Approvals")

    @rib.snapshot(_KEY, every=0.5)
    async def changes(ctx: RibContext) -> int:
        """Only a number, since MCP clients can read any snapshot."""
        return approvals.changes

    @waiting.read(**OPERATOR)
    async def read(ctx: RibContext) -> Any:
        return _cards(approvals.questions)

    @answers.action(title="Approve", consequence="The call runs, once, with these arguments.", **OPERATOR)
    async def approve(ctx: RibContext, id: str) -> None:
        approvals.resolve(id, "approve", ctx.caller.actor)

    @answers.action(
        title="Reject", consequence="The call is denied. Its caller is told the reason.", **OPERATOR
    )
    async def reject(ctx: RibContext, id: str, reason: str = "") -> None:
        approvals.resolve(id, "reject", ctx.caller.actor, reason)


def expiry(pending: PendingApproval) -> str:
    return datetime.fromtimestamp(pending.expires, UTC).isoformat(timespec="seconds")


def _cards(questions: list[PendingApproval]) -> object:
    from keelson_mcp.contract.views import Action, Card, Cards, Cell, Text

    def card(pending: PendingApproval) -> Card:
        fields: dict[str, Cell] = {
            "Caller": " → ".join(pending.callers),
            "Project": pending.project,
            "Asked by": "\n".join(pending.reasons),
            "Findings": ", ".join(pending.findings),
            "Expires": Text(text=expiry(pending), style="time"),
        }
        return Card(
            title=pending.tool,
            badge=Text(text=pending.id, style="code"),
            # Each line starts with a quote, so none can close the fence.
            body=f"```\n{pending.text}\n```" if pending.arguments else "No arguments.",
            fields={name: value for name, value in fields.items() if value},
            actions=[
                Action(name=f"answers/{n}", arguments={"id": pending.id}) for n in ("approve", "reject")
            ],
        )

    return Cards(items=[*map(card, questions)], empty="No call waits for an approval.")
