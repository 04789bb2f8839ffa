"""The operator commands behind `keelson-mcp chat`."""

import asyncio
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.feature import OPERATOR
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.chat.turns import Chats

EVENT = "notifications/keelson/chat"
OPTIONS: Options = {**OPERATOR, "timeout": MAX_SECONDS, "unrecorded": ["text"]}
"""Messages stay out of the ledger, so deleting a conversation leaves no copy of them."""


def declare(admin: Rib, chats: "Lazy[Chats]") -> None:
    @admin.tool(**OPTIONS)
    async def chat_turn(
        ctx: RibContext,
        text: str,
        conversation: str | None = None,
        provider: str | None = None,
        model: str | None = None,
        tools: list[str] | None = None,
        write: bool = False,
    ) -> Any:
        """Run one turn, and tell it in `EVENT` notifications. It lasts no longer than this call."""

        def notify(event: Json) -> None:
            ctx.call.channel.notify(EVENT, event)

        active = chats().start(
            ctx.call, text, conversation, provider, model, tools, write=write, notify=notify
        )
        notify({"type": "started", "conversation": active.conversation})
        try:
            await asyncio.wait([active.task])
        finally:
            await active.stop()
        if active.refusal:
            raise active.refusal
        report = active.turn.report()
        fields = ("text", "status", "provider", "steps", "tools", "notices", "usage", "trace")
        notify({"type": "ended", "turn": {name: report[name] for name in fields}})
        return {"conversation": active.conversation, "status": active.turn.status}

    @admin.tool(**OPTIONS)
    async def chat_interrupt(ctx: RibContext) -> None:
        await chats().stop_all(ctx.caller)

    @admin.tool(read_only=True, **OPTIONS)
    async def chat_list(ctx: RibContext, everywhere: bool = False) -> Any:
        store = chats().store
        return {
            "conversations": store.listing(ctx.project, everywhere=everywhere),
            "total": store.count(ctx.project, everywhere=everywhere),
        }

    @admin.tool(read_only=True, **OPTIONS)
    async def chat_latest(ctx: RibContext) -> Any:
        return {"conversation": chats().store.latest(ctx.project)}

    @admin.tool(read_only=True, **OPTIONS)
    async def chat_show(ctx: RibContext, id: str, turns: int) -> Any:
        id = chats().store.find(id)
        return {"conversation": id, "turns": [turn.report() for turn in chats().latest(id, turns)]}
