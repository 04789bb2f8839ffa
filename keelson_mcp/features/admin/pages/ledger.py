"""The Ledger page. What it shows is built in `ledger_views`, which is imported on first use."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.parameters import Cursor
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.database.connection import read
from keelson_mcp.feature import OPERATOR
from keelson_mcp.ledger import queries, verify
from keelson_mcp.ledger.chain import PREVIEW_BYTES, Status
from keelson_mcp.ledger.ledger import Ledger

MAX_CALLS = 1000
_SEARCH = f"Words in the first {PREVIEW_BYTES:,} bytes of the arguments."


def declare(rib: Rib, ledger: Ledger) -> None:
    # Verifying reads many rows, so this block does not refresh by itself.
    chain = rib.block("chain", title="Chain")
    calls = rib.block("calls", title="Calls", follows="rib:host:ledger")
    one = rib.block("trace", title="Trace", follows="rib:host:ledger")
    rib.surface("ledger", chain, calls, title="Ledger")
    rib.surface("ledger-trace", one, title="Trace")

    @rib.snapshot("rib:host:ledger", every=0.5)
    async def head(ctx: RibContext) -> int:
        return ledger.key_and_head.latest.id

    async def recent(wanted: queries.Filter, limit: int, before: int) -> queries.Calls:
        running = ledger.running
        return await read(ledger.path, lambda db: queries.recent(db, wanted, limit, running, before))

    @chain.read(**OPERATOR)
    async def check_chain(ctx: RibContext) -> Any:
        from keelson_mcp.features.admin.pages import ledger_views

        try:
            return ledger_views.verified(await verify.verify(ledger, newest=ledger_views.CHECKED_ROWS))
        except Refusal as refusal:
            return ledger_views.broken(refusal)

    @calls.read(**OPERATOR)
    async def listing(
        ctx: RibContext,
        tool: Annotated[str, Field(description="Part of a name, or a glob pattern.")] = "",
        actor: Annotated[str, Field(description="Part of a caller's name, or a glob pattern.")] = "",
        search: Annotated[str, Field(description=_SEARCH, max_length=queries.MAX_SEARCH_CHARACTERS)] = "",
        status: Literal["any failure", Status, "running", "event"] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: Annotated[int, Field(ge=1, le=MAX_CALLS)] = 50,
        before: Cursor = 0,
    ) -> Any:
        from keelson_mcp.features.admin.pages import ledger_views

        failed = status == "any failure"
        wanted = queries.Filter(
            _pattern(tool),
            _pattern(actor),
            status=None if failed else status,
            failed=failed,
            since=since,
            until=until,
            search=search,
        )
        return ledger_views.listing(await recent(wanted, limit, before), searched=bool(search))

    @one.read(**OPERATOR)
    async def trace(
        ctx: RibContext, trace: str, call: Annotated[int, Field(ge=0, lt=2**63)] = 0, before: Cursor = 0
    ) -> Any:
        from keelson_mcp.features.admin.pages import ledger_views

        found = await recent(queries.Filter(trace=trace), MAX_CALLS, before)
        if not (call or found.calls):
            message = f"The ledger has no trace {trace[:64]!r}."
            raise Refusal("unknown_trace", message, "It may have been pruned.")
        chosen = await verify.checked_call(ledger, call or found.calls[-1]["id"])
        return ledger_views.trace(found, chosen, before)


def _pattern(typed: str) -> str | None:
    text = typed.strip()
    return text if set(text) & set("*?[") else f"*{text}*" if text else None
