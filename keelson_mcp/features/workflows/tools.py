"""The `mcp__workflow__*` tools. Their descriptions are short because every agent's context has them."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.in_process import InProcess
from keelson_mcp.contract.json import Json, structured_result, text_result, to_text
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.workflows import saving
from keelson_mcp.features.workflows.api import artifacts, log_pages, reports
from keelson_mcp.features.workflows.api.follow import answer, follow_run
from keelson_mcp.features.workflows.format.problems import MAX_BYTES
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.tools.rib_services import RibHostLink
from keelson_mcp.tools.rib_source import RibSource

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import RunView

_RUNS: Options = {"capabilities": ("execute", "network"), "timeout": MAX_SECONDS}
_DEFAULT: Options = {"traits": ["listed_by_default"]}
"""For the tools that find and run a workflow, and those that a run's report names."""
_Position = Annotated[int, Field(ge=0)]
_NO_INPUTS: Json = {}
MAX_LISTED = 20


class _RawResults(InProcess):
    """Passes each function's MCP result through unchanged, since some are errors or contain links."""

    async def invoke(self, name: str, call: Call, *, hook: bool) -> Json:
        return dict((await super().invoke(name, call, hook=hook))["structuredContent"])


def source(service: WorkflowService) -> RibSource:
    rib = Rib(artifacts.SOURCE, title="Workflows")
    _files(rib, service)
    _runs(rib, service)
    _leases(rib, service)
    resources = artifacts.ArtifactResources(lambda id, caller: service.runs.get(id, caller))
    return RibSource(rib.id, _RawResults(rib, RibHostLink(rib.id, service.core.services)), resources)


def _files(rib: Rib, service: WorkflowService) -> None:
    @rib.tool(name="list", read_only=True, **_DEFAULT)
    async def listing(ctx: RibContext) -> Any:
        """List the workflows (graphs of shell, tool, model and approval steps) and their inputs."""
        return structured_result(service.listing(ctx.caller))

    @rib.tool(read_only=True, max_output=8 * MAX_BYTES)
    async def get(ctx: RibContext, name: str) -> Any:
        """Read a workflow's YAML. The bundled ones show the format."""
        entries = service.entries(ctx.caller)
        alike = [entry for entry in entries if entry.name == name]
        broken = alike and all(entry.errors for entry in alike)  # A broken file must be readable to be fixed.
        return text_result((alike[0] if broken else service.find(name, ctx.caller)).text)

    @rib.tool(read_only=True)
    async def validate(ctx: RibContext, yaml: str) -> Any:
        """Check a workflow's YAML: name, description, nodes.
        A node has id, depends_on, and one of bash, prompt, tool (and with), approval: {message}.
        It reads an output as $id.output, or in bash as $KEELSON_NODE_id_OUTPUT."""
        return structured_result(await service.validation(yaml, "yaml", ctx.caller))

    @rib.tool()
    async def save(
        ctx: RibContext,
        name: str,
        yaml: str,
        scope: Literal["project", "home"] = "project",
        overwrite: bool = False,
    ) -> Any:
        """Check and save a workflow for this project. `expose: true` makes it the tool mcp__flow__<name>."""
        if name in service.core.settings.config.workflows.named and not ctx.caller.is_operator:
            message = f"The user's config gives {name} extra reach, so only the user may change it."
            raise Refusal("denied", message, "Save it under another name.")
        entry, replaced = saving.save(service.catalog, ctx.caller, name, yaml, scope, overwrite)
        service.core.registry.changed.fire()
        warnings = [*map(str, entry.warnings)]
        if (used := service.catalog.find(name, ctx.project)).path != entry.path:
            warnings.append(f"In this project, {used.path} is used instead.")
        if entry.scope == "agent" and scope == "home":
            folder = service.core.home.root / "workflows"
            warnings.append(f"It counts in this project only. For all, the user can move it to {folder}.")
        saved = {"name": entry.name, "scope": entry.scope, "path": entry.path, "warnings": warnings}
        return structured_result(saved | ({"replaced": str(replaced)} if replaced else {}))


def _runs(rib: Rib, service: WorkflowService) -> None:
    async def followed(run: "RunView", call: Call, *, own: bool = False) -> Json:
        run = await follow_run(service.runs, run, call, own=own)
        return reports.for_model(service.runs.result_for(run, call.caller), failure=run.resumable)

    @rib.tool(**(_RUNS | _DEFAULT))
    async def run(
        ctx: RibContext, name: str, arguments: str = "", inputs: Json = _NO_INPUTS, provider: str = ""
    ) -> Any:
        """Run a workflow. Returns when it ends or needs an approval, or after 50 s while it goes on."""
        entry = service.find(name, ctx.caller)
        run = service.runs.start(
            entry, ctx.call, arguments=arguments, inputs=inputs, provider=provider or None
        )
        return await followed(run, ctx.call, own=True)

    @rib.tool(read_only=True, timeout=MAX_SECONDS, traits=["listed_by_default"])
    async def status(
        ctx: RibContext, id: str = "", wait: bool = False, node: str = "", logs: bool = False, offset: int = 0
    ) -> Any:
        """Show a run, or with no id the latest. `wait` waits as `run` does. `node` gives one output.
        `logs` gives each attempt's stdout and stderr. A negative `offset` counts from the end."""
        if not id:
            latest = service.runs.list(ctx.caller, limit=MAX_LISTED)
            return structured_result({"runs": [*map(reports.summary, latest)]})
        found = service.runs.get(id, ctx.caller)
        if wait:  # A read-only client cannot answer, even on a person's behalf.
            ask = not service.core.settings.config.expose.read_only
            found = await follow_run(service.runs, found, ctx.call, ask=ask)
        if logs:
            return structured_result(log_pages.page(service.runs.logs(found, node), offset, reports.PAGE))
        if node:
            return reports.page(service.runs.get(found.id, ctx.caller, node), node, offset)
        return reports.for_model(found)

    @rib.tool(read_only=True)
    async def events(ctx: RibContext, id: str, after: _Position = 0) -> Any:
        """Read a run's events and live output, from the `after` that the last call gave."""
        page, room = list[Json](), reports.PAGE
        for event in (found := service.runs.events(id, ctx.caller, min(after, 2**63 - 1))):
            shown = {"type": event.type, "node": event.node} | event.data
            if event.seq > after + 1:
                shown["cut_before"] = f"{event.seq - after - 1} events of output: see status, logs=true"
            if (room := room - len(to_text(shown))) < 0 and page:
                break
            page.append({key: value for key, value in shown.items() if value is not None})
            after = event.seq
        more = len(page) < len(found) or bool(found and service.runs.events(id, ctx.caller, after, 1))
        return structured_result({"events": page, "after": after, "more": more})

    @rib.tool(**(_RUNS | _DEFAULT))
    async def respond(
        ctx: RibContext, id: str, decision: Literal["approve", "reject"], text: str = "", pause_id: str = ""
    ) -> Any:
        """Ask the user to answer a run's approval, and wait. Yours counts only if `agents_may_answer`."""
        return await followed(await answer(service, id, ctx.call, decision, text, pause_id or None), ctx.call)

    @rib.tool(**(_RUNS | _DEFAULT))
    async def resume(ctx: RibContext, id: str) -> Any:
        """Go on with a failed or cancelled run. It reruns what failed or was edited, and all after that."""
        return await followed(service.runs.resume(id, ctx.call), ctx.call, own=True)

    @rib.tool(**_DEFAULT)
    async def cancel(ctx: RibContext, id: str) -> Any:
        """Stop a run and its processes. Uncommitted work is kept."""
        return reports.for_model(await service.runs.cancel(id, ctx.call))


def _leases(rib: Rib, service: WorkflowService) -> None:
    @rib.tool(**_RUNS)
    async def lease(ctx: RibContext, purpose: str, branch: str = "") -> Any:
        """Borrow a git worktree of this project, on its own branch, with dependencies installed."""
        return structured_result(vars(await service.runs.leases.lease(ctx.caller, purpose, branch or None)))

    @rib.tool(**_RUNS)
    async def release(ctx: RibContext, id: str) -> Any:
        """Give a leased worktree back. It is refused while there is uncommitted work."""
        return structured_result({"id": id, "notes": await service.runs.leases.release(ctx.caller, id)})
