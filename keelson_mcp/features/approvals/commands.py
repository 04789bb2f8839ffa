"""The operator's acts on approvals, and the Approvals page. No other caller has any of them."""

from datetime import UTC, datetime
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.tools.policy.approvals import Approvals, Decision, PendingApproval

_ACT: Options = {"operator_only": True, "max_output": MAX_MESSAGE_BYTES}
_KEY = "rib:host:approvals"


def declare(rib: Rib, approvals: Approvals) -> None:
    @rib.tool(read_only=True, **_ACT)
    async def approval_list(ctx: RibContext) -> Json:
        """List the calls that wait for an answer."""
        return {"approvals": [_described(question) for question in approvals.questions]}

    @rib.tool(**_ACT)
    async def approval_resolve(ctx: RibContext, id: str, decision: Decision, reason: str = "") -> Json:
        """Let a waiting call run, or deny it."""
        question = approvals.resolve(id, decision, ctx.caller.actor, reason)
        return {"id": question.id, "tool": question.tool, "decision": decision}

    waiting = rib.block("approvals", title="Approvals", follows=_KEY)
    # On no surface, so that each is offered only where the view names it.
    answers = rib.block("answers", title="Answers")
    rib.surface("approvals", waiting, title="Approvals")

    @rib.snapshot(_KEY, every=0.5)
    async def changes(ctx: RibContext) -> int:
        """Only a number, since MCP clients can read any snapshot."""
        return approvals.changes

    @waiting.read(**_ACT)
    async def read(ctx: RibContext) -> Any:
        return _page(approvals.questions)

    @answers.action(title="Approve", consequence="The call runs, once, with these arguments.", **_ACT)
    async def approve(ctx: RibContext, id: str) -> None:
        approvals.resolve(id, "approve", ctx.caller.actor)

    @answers.action(title="Reject", consequence="The call is denied. Its caller is told the reason.", **_ACT)
    async def reject(ctx: RibContext, id: str, reason: str = "") -> None:
        approvals.resolve(id, "reject", ctx.caller.actor, reason)


def _described(question: PendingApproval) -> Json:
    return vars(question) | {"expires": _expiry(question), "text": question.text}


def _expiry(question: PendingApproval) -> str:
    return datetime.fromtimestamp(question.expires, UTC).isoformat(timespec="seconds")


def _page(questions: list[PendingApproval]) -> object:
    from keelson_mcp.contract.views import Action, Card, Cards, Cell, Text

    def card(question: PendingApproval) -> Card:
        fields: dict[str, Cell] = {
            "Caller": " → ".join(question.callers),
            "Project": question.project,
            "Asked by": "\n".join(question.reasons),
            "Findings": ", ".join(question.findings),
            "Expires": Text(text=_expiry(question), style="time"),
        }
        return Card(
            title=question.tool,
            badge=Text(text=question.id, style="code"),
            # Each line starts with a quote, so none can close the fence.
            body=f"```\n{question.text}\n```" if question.arguments else "No arguments.",
            fields={name: value for name, value in fields.items() if value},
            actions=[
                Action(name=f"answers/{n}", arguments={"id": question.id}) for n in ("approve", "reject")
            ],
        )

    return Cards(items=[*map(card, questions)], empty="No call waits for an approval.")
