"""One attempt at a node, as a call that the policies judge and the ledger records; and whether to retry."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from keelson_mcp.contract.json import Json, text_result
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import ALL_CAPABILITIES, Bounds, Call, Capability, Spec
from keelson_mcp.features.workflows.format.blocks import Retry
from keelson_mcp.features.workflows.format.definition import (
    ApprovalNode,
    BashNode,
    LoopNode,
    ModelNode,
    Node,
    ScriptNode,
    Workflow,
)
from keelson_mcp.features.workflows.node_context import Done, Failed, Pause
from keelson_mcp.tools.executor import Executor

Outcome = Done | Pause | Failed

# A node has limits of its own, on its time and on its output.
_BOUNDS = Bounds(seconds=365 * 86_400, output_bytes=2**40)
_FINAL = frozenset({"output_schema", "run_cancelled", "child_cancelled", "rejected"})
_TRANSIENT = re.compile(
    r"time-?out|timed ?out|network|econnreset|econnrefused|connection (reset|refused)|socket hang up"
    r"|rate.?limit|too many requests|overloaded|server error|\b(429|50[234])\b",
    re.IGNORECASE,
)


def retry_delay(retry: Retry | None, attempts: int, failure: Refusal) -> float | None:
    """The seconds to wait before another try, or None if there is to be none."""
    if retry is None or attempts > retry.max_attempts:
        return None
    if failure.code in _FINAL or "abort" in failure.message.lower():
        return None
    if retry.on_error == "all" or failure.code == "timeout" or _TRANSIENT.search(failure.message):
        return retry.delay_ms / 1000 * 2.0 ** (attempts - 1)
    return None


def capabilities(node: Node) -> frozenset[Capability]:
    """What a node does itself. The tools that it calls are judged as calls of their own."""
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


def _allows_tool(node: ModelNode, hand: str) -> bool:
    allowed = node.allowed_tools is None or any(fnmatchcase(hand, p) for p in node.allowed_tools)
    return allowed and not any(fnmatchcase(hand, p) for p in node.denied_tools)


@dataclass(eq=False)
class _NodeTool:
    spec: Spec
    work: Callable[[Call], Awaitable[Done]]
    outcome: Outcome | None = None
    """Kept aside, since the executor passes on neither a pause nor a failure's output."""

    async def run(self, call: Call) -> Json:
        try:
            self.outcome = done = await self.work(call)
        except Pause as pause:
            self.outcome = pause
            return text_result(f"Paused: {pause.message}")
        except Failed as failure:
            self.outcome = failure
            raise
        return text_result(done.output)


async def attempt(
    executor: Executor,
    origin: Call,
    run_id: str,
    workflow: Workflow,
    node: Node,
    work: Callable[[Call], Awaitable[Done]],
) -> Outcome:
    """Do a node's `work` under `origin`, the call that started the run."""
    name = f"node/{workflow.name}/{node.id}"
    spec = Spec(f"mcp__workflow__{name}", {"name": name}, capabilities(node), _BOUNDS)
    arguments = {"run": run_id, "kind": node.kind}
    for _, source in node.sources(workflow.files):
        arguments["source"] = source
    tool = _NodeTool(spec, work)
    try:
        await executor.call(origin.nested(spec.name, arguments), tool)
    except Refusal as refusal:
        output = tool.outcome.output if isinstance(tool.outcome, Failed) else ""
        return Failed(refusal.code, refusal.message, refusal.remedy, output=output)
    assert tool.outcome is not None
    return tool.outcome
