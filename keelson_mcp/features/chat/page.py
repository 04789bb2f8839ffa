"""Declares the viewer's Chat page. Its views are loaded when it is first read."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.chat.commands import OPTIONS
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.chat.turns import Chats

KEY = "rib:host:chat"
SHOWN_TURNS = 100
Message = Annotated[str, Field(json_schema_extra={"format": "multiline"})]
"""A copy of `views.Multiline`. Importing that would load every view at boot."""
Write = Annotated[bool, Field(description="Let the model edit the checkout and run commands.")]
_SENDS = "Sends it to the provider. The model may call your tools."


def declare(admin: Rib, chats: "Lazy[Chats]") -> None:
    every = admin.block("chats", title="Chat", follows=KEY)
    one = admin.block("chat", title="Conversation", follows=KEY)
    admin.surface("chat", every, title="Chat")
    admin.surface("chat-one", one, title="Conversation")

    @admin.snapshot(KEY, every=0.2)
    async def count(ctx: RibContext) -> int:
        # Any MCP client may read this, so it must not load chat.
        return chats.loaded.changes if chats.loaded else 0

    @every.read(**OPTIONS)
    async def listing(ctx: RibContext) -> Any:
        from keelson_mcp.features.chat import views

        return views.listing(chats().store.listing(ctx.project), chats().active)

    @one.read(**OPTIONS)
    async def conversation(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.chat import views

        id = chats().store.find(id)
        turns = chats().latest(id, SHOWN_TURNS + 1)
        return views.conversation(id, turns[-SHOWN_TURNS:], whole=len(turns) <= SHOWN_TURNS)

    @every.action(title="Send", consequence=_SENDS, **OPTIONS)
    async def begin(
        ctx: RibContext, text: Message, provider: str = "", model: str = "", write: Write = False
    ) -> Any:
        from keelson_mcp.features.chat import views

        active = chats().start(ctx.call, text, provider=provider, model=model or None, write=write)
        return views.link(active.conversation)

    @one.action(title="Send", consequence=_SENDS, **OPTIONS)
    async def send(ctx: RibContext, id: str, text: Message, write: Write = False) -> None:
        chats().start(ctx.call, text, id, write=write)

    @one.action(title="Stop", consequence="Cancels the turn. The conversation is kept.", **OPTIONS)
    async def stop(ctx: RibContext, id: str) -> None:
        await chats().stop(id)

    @one.action(title="Delete", consequence="Forgets what was said. The ledger keeps the calls.", **OPTIONS)
    async def delete(ctx: RibContext, id: str) -> None:
        await chats().delete(id)
