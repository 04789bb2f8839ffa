"""The acts behind `keelson-mcp chat` and the Chat page. All are the operator's, and load chat on first use.

What is said stays out of their arguments' and results' records, so deleting a conversation deletes it.
"""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.chat.turns import Chats

EVENT = "notifications/keelson/chat"
KEY = "rib:host:chat"
SHOWN_TURNS = 100
ACT: Options = {
    "operator_only": True,
    "timeout": MAX_SECONDS,
    "max_output": MAX_MESSAGE_BYTES,
    "unrecorded": ["text"],
}
Message = Annotated[str, Field(json_schema_extra={"format": "multiline"})]
"""`views.Multiline`, which would load every view with the host."""
Write = Annotated[bool, Field(description="Let the model edit the checkout and run commands.")]
_SENDS = "Sends it to the provider. The model may call your tools."


def declare(rib: Rib, chats: "Lazy[Chats]") -> None:
    _commands(rib, chats)
    _pages(rib, chats)


def _commands(rib: Rib, chats: "Lazy[Chats]") -> None:
    @rib.tool(**ACT)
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
        from keelson_mcp.features.chat.permissions import TurnPermissions

        def tell(event: Json) -> None:
            ctx.call.channel.notify(EVENT, event)

        leave = TurnPermissions(tools, write)
        live = chats().start(
            ctx.call, text, leave, conversation=conversation, provider=provider, model=model, tell=tell
        )
        tell({"type": "started", "conversation": live.conversation})
        try:
            await asyncio.wait([live.task])
        finally:
            await live.stop()
        if live.refusal:
            raise live.refusal
        told = ("text", "status", "provider", "tools", "notices", "usage", "trace")
        tell({"type": "ended", "turn": {name: getattr(live.exchange, name) for name in told}})
        return {"conversation": live.conversation, "status": live.exchange.status}

    @rib.tool(**ACT)
    async def chat_interrupt(ctx: RibContext) -> None:
        await chats().stop_those_of(ctx.caller)

    @rib.tool(read_only=True, **ACT)
    async def chat_list(ctx: RibContext, everywhere: bool = False) -> Any:
        return {"conversations": chats().store.listing(ctx.project, everywhere=everywhere)}

    @rib.tool(read_only=True, **ACT)
    async def chat_latest(ctx: RibContext) -> Any:
        return {"conversation": chats().store.latest(ctx.project)}

    @rib.tool(read_only=True, **ACT)
    async def chat_show(ctx: RibContext, id: str, turns: int) -> Any:
        id = chats().store.find(id)
        return {"conversation": id, "turns": [vars(exchange) for exchange in chats().latest(id, turns)]}


def _pages(rib: Rib, chats: "Lazy[Chats]") -> None:
    every = rib.block("chats", title="Chat", follows=KEY)
    one = rib.block("chat", title="Conversation", follows=KEY)
    rib.surface("chat", every, title="Chat")
    rib.surface("chat-one", one, title="Conversation")

    @rib.snapshot(KEY, every=0.2)
    async def count(ctx: RibContext) -> int:
        return (
            chats.loaded.changes if chats.loaded else 0
        )  # Any MCP client may read this, so it loads nothing.

    @every.read(**ACT)
    async def listing(ctx: RibContext) -> Any:
        from keelson_mcp.features.chat import page

        return page.listing(chats().store.listing(ctx.project), chats().live)

    @one.read(**ACT)
    async def conversation(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.chat import page

        id = chats().store.find(id)
        exchanges = chats().latest(id, SHOWN_TURNS + 1)
        return page.conversation(id, exchanges[-SHOWN_TURNS:], whole=len(exchanges) <= SHOWN_TURNS)

    @every.action(title="Send", consequence=_SENDS, **ACT)
    async def begin(
        ctx: RibContext, text: Message, provider: str = "", model: str = "", write: Write = False
    ) -> Any:
        from keelson_mcp.features.chat import page
        from keelson_mcp.features.chat.permissions import TurnPermissions

        live = chats().start(
            ctx.call, text, TurnPermissions(write=write), provider=provider, model=model or None
        )
        return page.link(live.conversation)

    @one.action(title="Send", consequence=_SENDS, **ACT)
    async def send(ctx: RibContext, id: str, text: Message, write: Write = False) -> None:
        from keelson_mcp.features.chat.permissions import TurnPermissions

        chats().start(ctx.call, text, TurnPermissions(write=write), conversation=id)

    @one.action(title="Stop", consequence="Cancels the turn. The conversation is kept.", **ACT)
    async def stop(ctx: RibContext, id: str) -> None:
        await chats().stop(id)

    @one.action(title="Delete", consequence="Forgets what was said. The ledger keeps the calls.", **ACT)
    async def delete(ctx: RibContext, id: str) -> None:
        await chats().delete(id)
