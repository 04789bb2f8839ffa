"""One attempt at a node of any kind."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keelson_mcp.contract.json import Json, decode, text_of, to_text
from keelson_mcp.contract.provider import Turns
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.features.models.feature import ModelsFeature
from keelson_mcp.features.workflows.format.definition import (
    ApprovalNode,
    BashNode,
    CancelNode,
    CommandNode,
    LoopNode,
    ModelNode,
    PromptNode,
    ScriptNode,
    ToolNode,
    Workflow,
)
from keelson_mcp.features.workflows.format.substitution import substitute, substitute_value
from keelson_mcp.features.workflows.node_context import Done, Failed, NodeContext, Pause
from keelson_mcp.features.workflows.nodes.memory import recalled, write_back
from keelson_mcp.features.workflows.nodes.models import ModelNodes
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.validation import ArgumentValidator


class Nodes:
    def __init__(self, core: Core) -> None:
        self._turns: Callable[[], Turns] = lambda: core.features[ModelsFeature].providers()
        self._memories = lambda: core.features[MemoryFeature].client
        self._models = ModelNodes(self._turns, self._memories)
        self._executor = core.executor
        self._registry = core.registry

    def preflight(self, workflow: Workflow, provider: str | None) -> None:
        """Refuse a run that is sure to stop at a model node, before its other nodes have any effect."""
        if provider is not None:
            self._turns().provider_for(provider)
        for node in workflow.nodes:
            if isinstance(node, ModelNode) and node.when is None:
                self._models.provider(workflow, node, provider)

    async def run(self, step: NodeContext) -> Done:
        step = await recalled(self._memories, step)
        try:
            done = await self._bounded(step)
        except Refusal as failure:
            output = failure.output if isinstance(failure, Failed) else ""
            await write_back(self._memories, step, output, succeeded=False)
            raise
        await write_back(self._memories, step, done.output, succeeded=True)
        return done

    async def _bounded(self, step: NodeContext) -> Done:
        milliseconds = step.node.timeout if isinstance(step.node, ModelNode | ToolNode) else None
        try:
            async with asyncio.timeout(milliseconds and milliseconds / 1000):
                done = await self._attempt(step)
        except TimeoutError:
            raise Failed("timeout", f"The node timed out after {milliseconds:g} ms.") from None
        if step.node.output_schema is not None:
            _check_output(step.node.output_schema, done.output)
        return done

    async def _attempt(self, step: NodeContext) -> Done:
        match node := step.node:
            case BashNode():
                return await step.site.bash(step, node.bash, node.timeout / 1000)
            case ScriptNode():
                return await step.site.script(step)
            case PromptNode() | CommandNode():
                return await self._models.prompt(step, node)
            case LoopNode():
                return await self._models.loop(step, node)
            case ToolNode():
                return await self._tool(step, node)
            case ApprovalNode():
                return await self._approval(step, node)
            case CancelNode():
                raise Failed("run_cancelled", substitute(node.cancel, step.values))

    async def _tool(self, step: NodeContext, node: ToolNode) -> Done:
        schema = (await self._registry.resolve(node.tool, step.call.caller)).spec.definition.get(
            "inputSchema"
        )
        arguments = substitute_value(
            node.arguments, step.values, schema if isinstance(schema, dict) else None
        )
        try:
            result = await self._executor.call(step.call.nested(node.tool, arguments))
        except RpcError as error:
            raise Failed("tool_failed", f"{node.tool} failed: {error.message}") from None
        except Refusal as refusal:
            if refusal.code != "run_cancelled":
                raise
            # It was another run that was cancelled. This one goes on by its trigger rules.
            raise Failed("child_cancelled", refusal.message) from None
        output = _output_of(result)
        if result.get("isError"):
            said = self._executor.redactor.runs.apply(text_of(result))[-400:]
            raise Failed("tool_failed", f"{node.tool} failed: {said}", output=output)
        if others := sorted({str(part.get("type")) for part in result.get("content", ())} - {"text"}):
            step.say(
                "warning", f"{node.tool} also returned {' and '.join(others)} content, which is no output."
            )
        return Done(output)

    async def _approval(self, step: NodeContext, node: ApprovalNode) -> Done:
        approval, answer = node.approval, step.answer
        if answer and answer.decision == "approve":
            return Done(answer.text if approval.capture_response else "")
        reworks = answer.state.get("reworks", 0) + 1 if answer else 0
        if answer:
            if approval.on_reject is None or reworks > approval.on_reject.max_attempts:
                raise Failed("rejected", f"It was rejected. {answer.text}".strip(), output=answer.text)
            values = replace(step.values, extra={"REJECTION_REASON": answer.text})
            await self._models.turn(
                step, ModelNode(id=node.id), substitute(approval.on_reject.prompt, values), None
            )
        raise Pause(substitute(approval.message, step.values), {"reworks": reworks})


def _output_of(result: Json) -> str:
    """The structured value as JSON, so that its fields can be named, unless it only wraps the text."""
    text, value = text_of(result), result.get("structuredContent")
    wraps_text = value == text or (isinstance(value, dict) and list(value.values()) == [text])
    return text if value is None or wraps_text else to_text(value, compact=True)


def _check_output(schema: Json, output: str) -> None:
    try:
        value: Any = decode(output)
    except (ValueError, RecursionError):
        value = output
    check = ArgumentValidator(schema)
    # `echo 42` is as good a string as it is a number.
    if (problems := check.faults(value)) and (schema.get("type") != "string" or check.faults(output)):
        raise Failed("output_schema", f"The output does not meet output_schema: {problems}.", output=output)
