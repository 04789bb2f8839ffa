"""The tools that look things up. Their definitions are in every agent's context, so they are short."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, RESULT, Spec
from keelson_mcp.core import Core
from keelson_mcp.database.connection import read
from keelson_mcp.ledger.chain import Status
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.names import matches, owner
from keelson_mcp.tools.registry import TURN_RESULT_BYTES, Registry

if TYPE_CHECKING:
    from keelson_mcp.features.discovery.tool_search import ToolSearch

CALL_TOOL = "mcp__host__call_tool"
SEARCH_TOOLS = "mcp__host__search_tools"
READ_RESULT = "mcp__host__read_result"
HISTORY = "mcp__host__history"
MIN_PAGE_BYTES = 1000

# These tools return copies. In the ledger, a copy would outlast its original and be shown to other callers.
_COPIES: Options = {"unrecorded": [RESULT], "max_output": MAX_MESSAGE_BYTES, "traits": ["paged"]}
_NO_ARGUMENTS: Json = {}
_Limit = Annotated[int, Field(ge=1, le=50)]
_Phrase = Annotated[str, Field(max_length=500)]


def declare(rib: Rib, core: Core, search: Callable[[], "ToolSearch"]) -> None:
    registry, ledger = core.registry, core.ledger

    @rib.tool(read_only=True, **(_COPIES | {"traits": ["paged", "masks_itself", "finds_tools"]}))
    async def search_tools(
        ctx: RibContext, query: Annotated[str, Field(max_length=4000)], limit: _Limit = 5
    ) -> Any:
        """Find tools for a task, given in plain words, among all servers. Best first, with schemas."""
        await registry.prefetch(caller := ctx.caller)
        own = {spec.name: spec.shown for spec in _findable(registry, caller) if spec.name != SEARCH_TOOLS}
        found = await search().search(query, own, limit, env=caller.env, progress=ctx.progress)
        tools = [normalize_definition(own[hit.id]) | {"name": hit.id} for hit in found.hits]
        answer = {"tools": tools, "mode": found.mode} | ({"note": found.note} if found.note else {})
        if caller.kind == "client" and not registry.searches(caller):
            answer |= _unlisted(registry, caller, [hit.id for hit in found.hits])
        return core.redactor.results.definition(answer)

    @rib.tool(traits=["calls_tools"])
    async def call_tool(ctx: RibContext, name: str, arguments: Json = _NO_ARGUMENTS) -> Any:
        """Call a tool that search_tools found, by its whole name."""
        # A session or a turn rewrites this into a call of the named tool, so a valid call never gets here.
        raise Refusal(
            "bad_arguments", f"{CALL_TOOL} is for an MCP client to call another tool, not {name[:80]!r}."
        )

    @rib.tool(read_only=True, **(_COPIES | {"traits": ["paged", "reads_results"]}))
    async def read_result(
        ctx: RibContext,
        handle: str,
        offset: Annotated[int, Field(ge=0)] = 0,
        limit: Annotated[int, Field(ge=4)] = TURN_RESULT_BYTES,
        search: _Phrase = "",
    ) -> Any:
        """Read a result that was cut, from a byte offset, or find the lines that hold the text `search`."""
        most = max(registry.result_limit(ctx.caller) or limit, MIN_PAGE_BYTES)
        return await core.large_results.read(handle, ctx.caller, offset, min(limit, most), search)

    @rib.tool(read_only=True, **_COPIES)
    async def docs(ctx: RibContext, topic: str = "", page: Annotated[int, Field(ge=1)] = 1) -> str:
        """Read keelson-mcp's manual, such as how to write a workflow or a rib. Omit topic for the list."""
        from keelson_mcp.features.discovery import manual

        topics = manual.own_pages() | _rib_and_server_pages(registry, ctx.caller)
        return manual.page(topics, topic.strip(), page) if topic.strip() else manual.contents(topics)

    @rib.tool(name="history", read_only=True, **_COPIES)
    async def earlier_calls(
        ctx: RibContext,
        tool: _Phrase = "",
        status: Literal["", Status, "running"] = "",
        contains: _Phrase = "",
        limit: _Limit = 10,
    ) -> Any:
        """List earlier tool calls in this project and how they ended, newest first. Look before you retry.
        `tool` may have *. `contains` is text in the arguments or the result."""
        from keelson_mcp.features.discovery import history

        if ctx.project is None:
            remedy = "Over HTTP, add ?project=NAME to the address."
            raise Refusal("no_project", "This connection has no project, so it has no history.", remedy)
        names = [
            spec.name
            for spec in _visible(registry, ctx.caller)
            # A memory that the operator has restricted or rejected must not come back through the history.
            if spec.name not in (HISTORY, READ_RESULT) and owner(spec.name) != "mem"
            # A script may quote tools that this caller lacks. Its calls have rows of their own.
            if "runs_scripts" not in spec.traits
            # Built-in tools' results, such as another client's status or run, may hold what a profile hides.
            if ctx.caller.profile is None or owner(spec.name) not in ("host", "workflow", "flow")
            if not tool or matches(tool, spec) or tool in (spec.definition["name"], spec.shown["name"])
        ]
        query = history.HistoryQuery(ctx.project.id, names, status, contains, limit, ledger.running)
        return await read(ledger.path, lambda db: history.search(db, query))


def _shows(registry: Registry, spec: Spec, caller: Caller) -> bool:
    """What `[expose]` hides from clients is hidden from models, ribs and workflows, which could leak it."""
    return registry.lists(spec, caller) and (
        caller.kind in ("operator", "embedder") or registry.exposes(spec)
    )


def _visible(registry: Registry, caller: Caller) -> list[Spec]:
    return [tool.spec for tool in registry.tools(caller) if _shows(registry, tool.spec, caller)]


def _findable(registry: Registry, caller: Caller) -> list[Spec]:
    if caller.searchable is None:
        return _visible(registry, caller)
    return [tool.spec for tool in registry.tools(caller) if tool.spec.name in caller.searchable]


def _unlisted(registry: Registry, caller: Caller, found: list[str]) -> Json:
    """Most clients let a model call only what is listed, so say how the user can list the rest."""
    listed = {tool.spec.name for tool in registry.listed(caller)}
    if not (names := [name for name in found if name not in listed]):
        return {}
    groups = to_text(sorted({owner(name) or "" for name in names}))
    remedy = f"To list these, the user can add {groups} to `builtins` under [expose] in config.toml."
    return {"unlisted": {"tools": names, "remedy": remedy}}


def _rib_and_server_pages(registry: Registry, caller: Caller) -> dict[str, str]:
    """Each rib's docs and each server's instructions, unless all of its tools are hidden."""
    pages, ribs = dict[str, str](), registry.ribs()
    for id, listing in registry.listings(caller).items():
        if listing.tools and not any(_shows(registry, tool.spec, caller) for tool in listing.tools.values()):
            continue
        if id in ribs:
            pages |= {f"{id}/{topic}": text for topic, text in ribs[id].manifest.docs.items()}
        elif instructions := listing.about.get("instructions"):
            pages[f"{id}/instructions"] = str(instructions)
    return pages
