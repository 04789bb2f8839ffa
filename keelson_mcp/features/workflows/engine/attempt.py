"""Runs one attempt at a node as a tool call, so that policies check it and the ledger records it."""

import asyncio
import re
import shlex
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from keelson_mcp.contract.json import Json, text_result
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import ALL_CAPABILITIES, Bounds, Call, Capability, Spec
from keelson_mcp.features.workflows.format.definition import (
    ApprovalNode,
    BashNode,
    LoopNode,
    ModelNode,
    Node,
    ScriptNode,
)
from keelson_mcp.features.workflows.format.node_options import Retry
from keelson_mcp.features.workflows.node_context import Done, Failed, NodeContext, Pause
from keelson_mcp.features.workflows.nodes.kinds import run_node

Outcome = Done | Pause | Failed

# Nodes enforce their own time and output limits.
_BOUNDS = Bounds(seconds=365 * 86_400, output_bytes=2**40)
_NEVER_RETRIED = frozenset({"output_schema", "run_cancelled", "child_cancelled", "rejected"})
_TRANSIENT = re.compile(
    r"time-?out|timed ?out|network|econn(reset|refused|aborted)|connection (reset|refused|abort)"
    r"|socket hang up|rate.?limit|too many requests|overloaded|server error|\b(429|50[234])\b",
    re.IGNORECASE,
)


def retry_delay(retry: Retry | None, attempts: int, failure: Refusal) -> float | None:
    """Return the seconds to wait before the next attempt, or None to give up."""
    if retry is None or attempts > retry.max_attempts:
        return None
    if failure.code in _NEVER_RETRIED:
        return None
    if retry.on_error == "all" or failure.code == "timeout" or _TRANSIENT.search(failure.message):
        return retry.delay_ms / 1000 * 2.0 ** (attempts - 1)
    return None


def capabilities(node: Node) -> frozenset[Capability]:
    """The capabilities that the node itself uses. Each tool that it calls is checked separately."""
    match node:
        case BashNode() | ScriptNode():
            return ALL_CAPABILITIES
        case LoopNode() if node.loop.until_bash:
            return ALL_CAPABILITIES
        case ApprovalNode() if node.approval.on_reject:
            return ALL_CAPABILITIES
        case ModelNode() if _allows_tool(node, "Bash"):
            return ALL_CAPABILITIES
        case ModelNode():
            writes = _allows_tool(node, "Write") or _allows_tool(node, "Edit")
            return ALL_CAPABILITIES - ({"execute"} if writes else {"execute", "write"})
    return frozenset({"read"})


def _allows_tool(node: ModelNode, tool: str) -> bool:
    allowed = node.allowed_tools is None or any(fnmatchcase(tool, p) for p in node.allowed_tools)
    return allowed and not any(fnmatchcase(tool, p) for p in node.denied_tools)


@dataclass(eq=False)
class _NodeTool:
    spec: Spec
    ctx: NodeContext
    outcome: Outcome | None = None
    """Stored here because the executor passes on neither a pause nor a failure's output."""

    async def run(self, call: Call) -> Json:
        try:
            self.outcome = done = await run_node(replace(self.ctx, call=call))
        except Pause as pause:
            self.outcome = pause
            return text_result(f"Paused: {pause.message}")
        except Failed as failure:
            self.outcome = failure
            raise
        return text_result(done.output)


async def attempt(ctx: NodeContext) -> Outcome:
    """Run the node in a new call, nested in `ctx.call`, and end its log."""
    log = ctx.log
    try:
        outcome = await _call_node(ctx)
    except BaseException as error:
        log.end("cancelled" if isinstance(error, asyncio.CancelledError) else "failed")
        raise
    if not isinstance(outcome, Failed):
        log.end("succeeded" if isinstance(outcome, Done) else "paused")
        return outcome
    log.end("failed", outcome.code)
    if not log.size:
        return outcome
    where = f"(Its log: `keelson-mcp workflow logs {ctx.run_id} {shlex.quote(ctx.id)}`)"
    return Failed(outcome.code, outcome.message, f"{outcome.remedy} {where}".lstrip(), output=outcome.output)


async def _call_node(ctx: NodeContext) -> Outcome:
    workflow, node = ctx.workflow, ctx.node
    name = f"node/{workflow.name}/{node.id}"
    spec = Spec(f"mcp__workflow__{name}", {"name": name}, capabilities(node), _BOUNDS)
    arguments: Json = {"run": ctx.run_id, "kind": node.kind}
    if ctx.index is not None:
        arguments["item"] = ctx.index
    for _, source in node.sources(workflow.files):
        arguments["source"] = source
    tool = _NodeTool(spec, ctx)
    try:
        await ctx.core.executor.call(ctx.call.nested(spec.name, arguments), tool)
    except Refusal as refusal:
        output = tool.outcome.output if isinstance(tool.outcome, Failed) else ""
        return Failed(refusal.code, refusal.message, refusal.remedy, output=output)
    assert tool.outcome is not None
    return tool.outcome
