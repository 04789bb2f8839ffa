"""A provider with no model, for trying a workflow's shape. It serves only when asked for by name."""

from collections.abc import AsyncIterator

from keelson_mcp.contract.provider import Event, Finished, Text, Turn


class Stub:
    id = "stub"

    async def stream(self, turn: Turn) -> AsyncIterator[Event]:
        """It echoes the prompt."""
        yield Text(turn.request.prompt)
        yield Finished(turn.request.prompt, turn.request.session or "echo")
