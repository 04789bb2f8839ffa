"""Declares the viewer's Chat page. Its views are loaded when it is first read."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keelson_mcp.contract.parameters import Cursor, Multiline
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.chat.commands import OPTIONS
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.chat.turns import Chats

KEY = "rib:host:chat"
Write = Annotated[bool, Field(description="Let the model edit the checkout and run commands.")]
Model = Annotated[str, Field(description="Leave it empty to go on with the same one.")]
_SENDS = "Sends it to the provider. The model may call your tools."


def declare(admin: Rib, chats: "Lazy[Chats]") -> None:
    every = admin.block("chats", title="Chat", follows=KEY)
    one = admin.block("chat", title="Conversation", follows=KEY)
    admin.surface("chat", every, title="Chat")
    admin.surface("chat-one", one, title="Conversation")

    @admin.snapshot(KEY, every=0.2)
    async def count(ctx: RibContext) -> int:
        # Any MCP client may read this, so it must not load chat.
        return chats.loaded.store.changes if chats.loaded else 0

    @every.read(**OPTIONS)
    async def listing(ctx: RibContext, offset: Cursor = 0) -> Any:
        from keelson_mcp.features.chat import views

        store = chats().store
        return views.listing(
            store.listing(ctx.project, offset), chats().active, offset, store.count(ctx.project)
        )

    @one.read(**OPTIONS)
    async def conversation(ctx: RibContext, id: str, skip: Cursor = 0) -> Any:
        from keelson_mcp.features.chat import views

        id = chats().store.find(id)
        turns = chats().latest(id, views.PAGE_TURNS + 1, skip)
        return views.conversation(id, chats().store.title(id), turns, skip, running=id in chats().active)

    @every.action(title="Send", consequence=_SENDS, **OPTIONS)
    async def begin(
        ctx: RibContext, text: Multiline, provider: str = "", model: str = "", write: Write = False
    ) -> Any:
        from keelson_mcp.features.chat import views

        active = chats().start(ctx.call, text, provider=provider, model=model or None, write=write)
        return views.link(active.conversation)

    @one.action(title="Send", consequence=_SENDS, **OPTIONS)
    async def send(
        ctx: RibContext, id: str, text: Multiline, model: Model = "", write: Write = False
    ) -> None:
        chats().start(ctx.call, text, id, model=model or None, write=write)

    @one.action(title="Stop", consequence="Cancels the turn. The conversation is kept.", **OPTIONS)
    async def stop(ctx: RibContext, id: str) -> None:
        await chats().stop(id)

    @one.action(title="Delete", consequence="Forgets what was said. The ledger keeps the calls.", **OPTIONS)
    async def delete(ctx: RibContext, id: str) -> None:
        await chats().delete(id)
