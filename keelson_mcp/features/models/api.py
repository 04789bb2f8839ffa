"""Turns for an embedding program and for ribs. Each is one ledger call, with the model's calls under it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from keelson_mcp.contract.json import Json, text_result
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.provider import Effort, Event, Reply, Request, Turns
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Bounds, Call, Spec
from keelson_mcp.core import Core
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.names import matches, owner
from keelson_mcp.tools.rib_services import Serving

TURN = "mcp__host__turn"
"""Never listed as a tool. Policies match this name, and `may_call` grants it to a rib."""
_SPEC = Spec(TURN, {"name": "turn"}, frozenset({"read", "network"}), Bounds(MAX_SECONDS, MAX_MESSAGE_BYTES))


@dataclass(eq=False)
class _TurnTool:
    turns: Turns
    request: Request
    on_event: Callable[[Event], None] | None
    reply: Reply | None = None
    spec: Spec = _SPEC

    async def run(self, call: Call) -> Json:
        reply = self.reply = await self.turns.run(replace(self.request, call=call), self.on_event)
        return text_result(reply.text) | {"_meta": {"provider": reply.provider}}


async def ask(
    executor: Executor, turns: Turns, request: Request, on_event: Callable[[Event], None] | None = None
) -> Reply:
    """`request.call` is a call of `TURN` that has not been made yet. Its arguments are filled in here."""
    arguments = {key: getattr(request, key) for key in ("prompt", "provider", "model", "system", "effort")}
    arguments["tools"] = list(request.allowed_tools or ())
    call = replace(request.call, arguments={key: value for key, value in arguments.items() if value})
    await executor.call(call, turn := _TurnTool(turns, request, on_event))
    assert turn.reply
    return turn.reply


def provide(core: Core, turns: Callable[[], Turns]) -> None:
    """Give ribs the `turn` service."""

    async def allowed_tools(call: Call, patterns: list[str]) -> list[str]:
        """The tools that match the patterns and that the rib itself may call. Never the code tools."""
        rib = call.caller.name
        if patterns:
            await core.registry.prefetch(call.caller)
        entry = core.settings.config.ribs.get(rib)
        grants = [f"mcp__{rib}__*", *(entry.may_call if entry else ())]
        specs = [tool.spec for tool in core.registry.tools(call.caller) if owner(tool.spec.name) != "code"]
        own = [spec for spec in specs if any(matches(grant, spec) for grant in grants)]
        for pattern in patterns:
            if not any(matches(pattern, spec) for spec in own):
                remedy = f"A model gets the rib's own tools, and those in `may_call` under [ribs.{rib}]."
                close = nearest(pattern, (spec.name for spec in own))
                message = f"The rib {rib} has no tool {pattern[:200]!r} to give to a model."
                raise Refusal("denied", message, f"{close} {remedy}".strip())
        return [spec.name for spec in own if any(matches(pattern, spec) for pattern in patterns)]

    @core.services.provide
    async def turn(
        call: Serving,
        /,
        prompt: str,
        provider: str | None,
        model: str | None,
        system: str | None,
        effort: Effort | None,
        tools: list[str],
        session: str | None,
    ) -> Json:
        request = Request(
            prompt,
            call.nested(TURN, {}),
            provider=provider,
            model=model,
            system=system,
            effort=effort,
            session=session,
            allowed_tools=await allowed_tools(call, tools),
            labels={"source": "rib", "rib": call.caller.name},
        )
        return asdict(await ask(core.executor, turns(), request))
