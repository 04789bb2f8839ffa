"""The channel from a server to a client that has not called it yet."""

from collections.abc import Callable
from dataclasses import dataclass

from keelson_mcp.contract.caller import Channel
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal


@dataclass(frozen=True)
class UnattendedChannel:
    """It passes on notifications and the request for roots, but nothing that the user would be asked."""

    client: Channel
    on_question: Callable[[], None]

    @property
    def stateless(self) -> bool:
        return self.client.stateless

    @property
    def capabilities(self) -> Json:
        return self.client.capabilities

    @property
    def log_level(self) -> str | None:
        return self.client.log_level

    def notify(self, method: str, params: Json) -> None:
        self.client.notify(method, params)

    async def ask(self, method: str, params: Json) -> Json:
        if method == "roots/list":
            return await self.client.ask(method, params)
        self.on_question()
        raise Refusal("cannot_ask", "No call is running, so there is no client to ask.")
