"""The tools `mcp__mem__*`. Their definitions are in every agent's context, so they are short."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from keelson_mcp.contract.memory import MAX_RECALLED, EntryType, Scope
from keelson_mcp.contract.rib import Rib, RibContext

if TYPE_CHECKING:
    from keelson_mcp.features.memory.service import MemoryService


def _drop_default(schema: dict[str, Any]) -> None:
    schema.pop("default", None)


# For a parameter that may be left out: its schema has no `anyOf` and no `"default": null`.
_Absent = SkipJsonSchema[None]
_OPTIONAL = Field(json_schema_extra=_drop_default)
_Days = Annotated[Annotated[int, Field(ge=1, le=36_500)] | _Absent, _OPTIONAL]
_Id = Annotated[str | _Absent, _OPTIONAL]


def rib(service: Callable[[], "MemoryService"]) -> Rib:
    rib = Rib("mem", title="Memory")

    @rib.tool()
    async def remember(
        ctx: RibContext,
        text: str,
        type: EntryType = "lesson",
        scope: Annotated[Scope | _Absent, _OPTIONAL] = None,
        sources: Annotated[list[str] | _Absent, _OPTIONAL] = None,
        confidence: Annotated[Annotated[float, Field(ge=0, le=1)] | _Absent, _OPTIONAL] = None,
        stale_days: _Days = None,
        supersedes: _Id = None,
    ) -> Any:
        """Save one self-contained fact for later sessions and other agents. No secrets.
        It stays in this project, unless scope is user. To correct evidence, give its id as supersedes."""
        return await service().remember(
            ctx.call,
            text,
            type,
            scope,
            sources=sources or (),
            confidence=confidence,
            stale_days=stale_days,
            supersedes=supersedes,
        )

    @rib.tool(read_only=True, traits=["returns_memories"])
    async def recall(
        ctx: RibContext,
        query: str,
        type: Annotated[EntryType | _Absent, _OPTIONAL] = None,
        limit: Annotated[int, Field(ge=1, le=MAX_RECALLED)] = 5,
        days: _Days = None,
    ) -> Any:
        """Search what agents have learned in this project and about the user. Try it before you dig.
        An empty query gives the notebook and the user's instructions."""
        return await service().recall(ctx.call, query, type, limit, days)

    @rib.tool()
    async def note(ctx: RibContext, text: str, section: str = "Log", supersedes: _Id = None) -> Any:
        """Add a short note to the project's notebook, which opens the prompt of each chat and workflow."""
        return await service().remember(
            ctx.call, text, "work_log", "project", section=section.strip() or "Log", supersedes=supersedes
        )

    return rib
