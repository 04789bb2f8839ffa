"""Sets up chat, which is loaded on first use."""

from collections.abc import Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Feature
from keelson_mcp.features.chat import commands, page
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.chat.turns import Chats
    from keelson_mcp.features.memory.text_copies import Passage


@dataclass
class ChatFeature(Feature):
    chats: "Lazy[Chats]"

    @property
    def busy(self) -> bool:
        return bool(self.chats.loaded and self.chats.loaded.active)

    async def erase(self, passage: "Passage", traces: Collection[str]) -> dict[str, int]:
        return {"turns": await self.chats().erase(passage)}

    def works_for(self, caller: Caller) -> bool:
        chats = self.chats.loaded
        return chats is not None and any(turn.call.caller is caller for turn in chats.active.values())

    async def stop(self) -> None:
        if self.chats.loaded:
            await self.chats.loaded.stop_all()


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> ChatFeature:
    @Lazy
    def chats() -> "Chats":
        from keelson_mcp.features.chat.turns import Chats

        return Chats(core)

    commands.declare(admin, chats)
    page.declare(admin, chats)
    return ChatFeature(chats)
