"""The commands behind `keelson-mcp ledger`."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.database.connection import read
from keelson_mcp.feature import OPERATOR
from keelson_mcp.ledger import prune, queries, verify
from keelson_mcp.ledger.chain import Status
from keelson_mcp.ledger.ledger import Ledger

_DATES = "Write a date as 2025-01-31 or 2025-01-31T09:00."

Count = Annotated[int, Field(ge=0, lt=2**63)]


def declare(rib: Rib, ledger: Ledger) -> None:
    reading = rib.tool(read_only=True, **OPERATOR)

    def last_row(ctx: RibContext) -> int:
        return ctx.call.intent - 1 if ctx.call.intent else ledger.key_and_head.latest.id

    @reading
    async def ledger_list(
        ctx: RibContext,
        limit: Annotated[int, Field(ge=1, le=10_000)] = 20,
        tool: str | None = None,
        actor: str | None = None,
        project: str | None = None,
        trace: str | None = None,
        status: Literal[Status, "running", "event"] | None = None,
        failed: bool = False,
        since: datetime | None = None,
        until: datetime | None = None,
        search: Annotated[str, Field(max_length=queries.MAX_SEARCH_CHARACTERS)] = "",
        before: Count = 0,
    ) -> Any:
        """List the newest calls. `tool` and `actor` are globs, and `next` is the next page's `before`."""
        wanted = queries.Filter(tool, actor, project, trace, status, failed, since, until, search)
        running = [id for id in ledger.running if id != ctx.call.intent]
        found = await read(ledger.path, lambda db: queries.recent(db, wanted, limit, running, before))
        return {"calls": found.calls, "next": found.older}

    @reading
    async def ledger_show(ctx: RibContext, id: Count) -> Any:
        """Show one call or event, with its previews, its hashes and any faults in its rows."""
        return await verify.checked_call(ledger, id)

    @reading
    async def ledger_verify(ctx: RibContext) -> Any:
        """Check that no row was edited, removed or cut from the end."""
        return await verify.verify(ledger)

    @reading
    async def ledger_export(
        ctx: RibContext, after: Count = 0, limit: Annotated[int, Field(ge=1, le=1000)] = 500
    ) -> Any:
        """Give the whole rows that follow `after`, and the id of the last row before this call."""
        end = last_row(ctx)
        return {"rows": await read(ledger.path, lambda db: queries.page(db, after, limit)), "end": end}

    @rib.tool(**(OPERATOR | {"traits": ["uses_reserve"]}))
    async def ledger_prune(
        ctx: RibContext,
        before: Count | str | None = None,
        keep: Count | None = None,
        previews_only: bool = False,
        accept_damage: bool = False,
    ) -> Any:
        """Remove the rows before a row or an ISO date, or all but the newest `keep`."""
        if keep is not None and before is None:
            through = last_row(ctx) - keep
        elif keep is None and isinstance(before, int):
            if (through := before - 1) > last_row(ctx):
                message = f"There is no row {before}: the newest is {last_row(ctx)}."
                raise Refusal("bad_arguments", message, f"{_DATES} To prune all, give `--keep 0`.")
        elif keep is None and isinstance(before, str):
            moment = _parse_date(before)
            through = await read(ledger.path, lambda db: queries.last_before(db, moment))
        else:
            raise Refusal("bad_arguments", "Say how much to prune.", "Give one of `--before` and `--keep`.")
        return await prune.prune(ledger, through, previews_only=previews_only, accept_damage=accept_damage)


def _parse_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        message = f"{text[:80]!r} is neither a row's id nor a date."
        raise Refusal("bad_arguments", message, _DATES) from None
