"""The operator's side of workflows: the acts behind `keelson-mcp workflow`, and the doctor's check."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.feature import Finding
from keelson_mcp.features.workflows.api import reports
from keelson_mcp.features.workflows.api.follow import narrator
from keelson_mcp.features.workflows.search_paths import SearchPath
from keelson_mcp.features.workflows.service import ACT, WorkflowService

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import Event


def declare(rib: Rib, desk: WorkflowService) -> None:
    act, look = rib.tool(**ACT), rib.tool(read_only=True, **ACT)

    @look
    async def workflow_list(ctx: RibContext) -> Any:
        return desk.listing(ctx.project)

    @look
    async def workflow_validate(ctx: RibContext, path: str) -> Any:
        if not os.path.isfile(file := Path(path)):
            raise Refusal("unknown_file", f"There is no file {path}.", "Give the path of a .yaml file.")
        if isinstance(
            text := await asyncio.to_thread(SearchPath(file.parent, file.parent).read, file.name), str
        ):
            return desk.validation(text, path, ctx.project)
        return {"valid": False, "name": None, "nodes": None, "errors": [str(text)], "warnings": []}

    @act
    async def workflow_run(
        ctx: RibContext,
        name: str,
        arguments: str = "",
        inputs: Json | None = None,
        provider: str | None = None,
    ) -> Any:
        entry = desk.catalog.find(name, ctx.project)
        return {
            "id": desk.runs.start(entry, ctx.call, arguments=arguments, inputs=inputs, provider=provider).id
        }

    @look
    async def workflow_runs(ctx: RibContext) -> Any:
        return {"runs": [reports.whole(run) for run in desk.runs.list(ctx.caller, everywhere=True)]}

    @look
    async def workflow_status(ctx: RibContext, id: str) -> Any:
        return reports.whole(desk.runs.get(id, ctx.caller))

    @look
    async def workflow_wait(ctx: RibContext, id: str, progress: bool) -> Any:
        hear = narrator(ctx.call, desk.runs.get(id, ctx.caller)) if progress else None
        return reports.whole(await desk.runs.wait(id, None, hear))

    @look
    async def workflow_glance(ctx: RibContext, id: str, after: int, seconds: float) -> Any:
        """One frame of the live view: no outputs, but the last line that each node has said since `after`."""
        said: Json = {}

        def hear(event: "Event") -> None:
            nonlocal after
            after = event.seq
            if event.node and event.spoken:
                said[event.node] = " ".join(event.data["text"].rstrip().rpartition("\n")[2][-200:].split())

        seen = reports.whole(await desk.runs.wait(id, seconds, hear, after=after))
        nodes = [node | {"output": ""} for node in seen["nodes"]]
        return seen | {"nodes": nodes, "result": None, "said": said, "after": after}

    @act
    async def workflow_respond(
        ctx: RibContext,
        id: str,
        decision: Literal["approve", "reject"],
        text: str = "",
        node: str | None = None,
        pause_id: str | None = None,
    ) -> Any:
        return {"id": desk.runs.respond(id, ctx.call, decision, text, node, pause_id).id}

    @act
    async def workflow_resume(ctx: RibContext, id: str) -> Any:
        return {"id": desk.runs.resume(id, ctx.call).id}

    @act
    async def workflow_cancel(ctx: RibContext, id: str) -> Any:
        return reports.whole(await desk.runs.cancel(id, ctx.call))

    @act
    async def workflow_lease(ctx: RibContext, purpose: str, branch: str | None) -> Any:
        return vars(await desk.leases.lease(ctx.caller, purpose, branch))

    @look
    async def workflow_leases(ctx: RibContext) -> Any:
        return {"leases": [vars(lease) for lease in desk.leases.list(None)]}

    @act
    async def workflow_release(ctx: RibContext, id: str) -> Any:
        return {"id": id, "notes": await desk.leases.release(ctx.caller, id)}


async def examine(desk: WorkflowService, caller: Caller) -> AsyncIterator[Finding]:
    """The first error of each file that cannot be run, be it in the file or in a command that it names."""
    for entry in desk.catalog.entries(caller.project):
        if entry.scope == "bundled":
            continue
        if errors := entry.errors or desk.catalog.check(entry.text, entry.path, caller.project).errors:
            first = errors[0]
            rest = f"`keelson-mcp workflow validate {shlex.quote(str(entry.path))}` shows every error."
            yield Finding(
                "problem", f"{first.file}:{first.line}: {first.message}", f"{first.fix} {rest}".strip()
            )
