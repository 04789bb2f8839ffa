"""Operator commands for ribs. Adding a rib takes two, so the operator accepts exactly what was shown."""

import itertools
from typing import Annotated

from pydantic import Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.core import Core
from keelson_mcp.features.ribs import sources
from keelson_mcp.features.ribs.installed import summary
from keelson_mcp.features.ribs.installed_set import Ribs, Staged
from keelson_mcp.features.ribs.record import privileges, widening
from keelson_mcp.tools.names import matches

_BUILD_SECONDS = 3600
Ticket = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]


def declare(admin: Rib, core: Core, ribs: Ribs) -> None:
    def preview(staged: Staged, caller: Caller) -> Json:
        new, old = staged.record.manifest, staged.old
        shown = summary(staged.record)
        specs = (tool.spec for tool in core.registry.tools(caller))
        return shown | {
            "ticket": staged.ticket,
            "replaces": old and summary(old),
            "privileges": privileges(new),
            "widens": widening(old.manifest, new) if old else None,
            "judged": [spec.name for spec in specs if any(matches(p, spec) for p in shown["judges"])],
            # A new rib inherits the data and secrets that are stored under its id.
            "data": (data := ribs.data(new.id)) and str(data),
            "secrets": [name for name in core.vault.names() if name.startswith(f"rib_{new.id}_")],
        }

    @admin.tool(operator_only=True, capabilities=["execute", "network"], timeout=_BUILD_SECONDS)
    async def stage_rib(ctx: RibContext, source: str | None = None, updates: str | None = None) -> Json:
        """Build a rib, confined, and show what it asks for. An update's source is by default its last."""
        old = ribs.record(updates) if updates is not None else None
        if not (source := source or (old.source if old else None)):
            raise Refusal("bad_arguments", "The rib's source is not known.", "Give it as SOURCE.")
        parsed, steps = sources.parse(source), itertools.count(1)

        def report(status: str) -> None:
            if status:
                ctx.progress(next(steps), message=f"Building{status}")

        return preview(await ribs.stage(parsed, updates, ctx.caller, report), ctx.caller)

    @admin.tool(operator_only=True)
    async def accept_rib(ctx: RibContext, ticket: Ticket) -> Json:
        """Install what `stage_rib` built."""
        return await ribs.accept(ticket, ctx.caller)

    @admin.tool(operator_only=True)
    async def discard_rib(ctx: RibContext, ticket: Ticket) -> None:
        """Delete what `stage_rib` built."""
        await ribs.discard(ticket)

    @admin.tool(operator_only=True)
    async def remove_rib(ctx: RibContext, id: str) -> Json:
        """Stop a rib and delete its code. Its data and secrets are kept."""
        kept = await ribs.remove(id)
        return {"id": id, "kept": kept and str(kept)}

    @admin.tool(operator_only=True, read_only=True, max_output=MAX_MESSAGE_BYTES)
    async def list_ribs(ctx: RibContext) -> Json:
        """The installed ribs."""
        return {"ribs": ribs.describe(ctx.caller)}
