"""The operator commands behind `keelson-mcp workflow`."""

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.workflows.api import log_pages, reports
from keelson_mcp.features.workflows.api.follow import progress_reporter
from keelson_mcp.features.workflows.search_paths import SearchPath
from keelson_mcp.features.workflows.service import COMMAND, WorkflowService

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import Event

_FOLLOW_SECONDS = 0.2


def declare(rib: Rib, service: WorkflowService) -> None:
    command, query = rib.tool(**COMMAND), rib.tool(read_only=True, **COMMAND)

    @query
    async def workflow_list(ctx: RibContext) -> Any:
        return service.listing(ctx.caller)

    @query
    async def workflow_validate(ctx: RibContext, path: str, provider: str | None = None) -> Any:
        if not os.path.isfile(file := Path(path)):
            raise Refusal("unknown_file", f"There is no file {path}.", "Give the path of a .yaml file.")
        text = await asyncio.to_thread(SearchPath(file.parent, file.parent).read, file.name)
        if isinstance(text, str):
            return await service.validation(text, path, ctx.caller, provider)
        return {"valid": False, "name": None, "nodes": None, "errors": [str(text)], "warnings": []}

    @command
    async def workflow_run(
        ctx: RibContext,
        name: str,
        arguments: str = "",
        inputs: Json | None = None,
        provider: str | None = None,
    ) -> Any:
        entry = service.catalog.find(name, ctx.project)
        run = service.runs.start(entry, ctx.call, arguments=arguments, inputs=inputs, provider=provider)
        return {"id": run.id}

    @command
    async def workflow_rerun(ctx: RibContext, id: str, inputs: Json) -> Any:
        return {"id": service.runs.rerun(id, ctx.call, inputs).id}

    @query
    async def workflow_logs(ctx: RibContext, id: str, node: str, positions: Json, wait: bool) -> Any:
        run = service.runs.get(id, ctx.caller)
        if wait:
            run = await service.runs.wait(run.id, _FOLLOW_SECONDS)
        page = log_pages.unread(service.runs.logs(run, node), positions)
        return page | {"running": run.status == "running"}

    @query
    async def workflow_runs(ctx: RibContext) -> Any:
        return {"runs": [reports.in_full(run) for run in service.runs.list(ctx.caller, everywhere=True)]}

    @query
    async def workflow_status(ctx: RibContext, id: str) -> Any:
        return reports.in_full(service.runs.get(id, ctx.caller))

    @query
    async def workflow_wait(ctx: RibContext, id: str, progress: bool) -> Any:
        on_event = progress_reporter(ctx.call, service.runs.get(id, ctx.caller)) if progress else None
        return reports.in_full(await service.runs.wait(id, None, on_event))

    @query
    async def workflow_glance(ctx: RibContext, id: str, after: int, seconds: float) -> Any:
        """One frame of the live view. It omits outputs, and has each node's last line since `after`."""
        from keelson_mcp.features.workflows.format.item_lists import node_of

        last_lines: Json = {}

        def on_event(event: "Event") -> None:
            nonlocal after
            after = event.seq
            if event.node and event.is_output:
                line = event.data["text"].rstrip().rpartition("\n")[2]
                line = f"…{line[-200:]}" if line[200:] else line
                last_lines[node_of(event.node)] = " ".join(line.split())

        report = reports.in_full(await service.runs.wait(id, seconds, on_event, after=after))
        nodes = [
            node | {"output": "", "items": node["items"] and node["items"] | {"listed": []}}
            for node in report["nodes"]
        ]
        return report | {"nodes": nodes, "result": None, "said": last_lines, "after": after}

    @command
    async def workflow_respond(
        ctx: RibContext,
        id: str,
        decision: Literal["approve", "reject"],
        text: str = "",
        node: str | None = None,
        pause_id: str | None = None,
    ) -> Any:
        return {"id": service.runs.respond(id, ctx.call, decision, text, node, pause_id).id}

    @command
    async def workflow_resume(ctx: RibContext, id: str) -> Any:
        return {"id": service.runs.resume(id, ctx.call).id}

    @command
    async def workflow_cancel(ctx: RibContext, id: str) -> Any:
        return reports.in_full(await service.runs.cancel(id, ctx.call))

    @command
    async def workflow_lease(ctx: RibContext, purpose: str, branch: str | None) -> Any:
        return vars(await service.runs.leases.lease(ctx.caller, purpose, branch))

    @query
    async def workflow_leases(ctx: RibContext) -> Any:
        return {"leases": [vars(lease) for lease in service.runs.leases.list(None)]}

    @command
    async def workflow_release(ctx: RibContext, id: str) -> Any:
        return {"id": id, "notes": await service.runs.leases.release(ctx.caller, id)}
