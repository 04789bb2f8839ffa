"""Runs one attempt at a node of any kind."""

import asyncio
from dataclasses import replace
from typing import Any

from keelson_mcp.contract.json import Json, decode, text_of, to_text
from keelson_mcp.contract.refusal import Refusal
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
)
from keelson_mcp.features.workflows.format.substitution import substitute, substitute_value
from keelson_mcp.features.workflows.node_context import Done, Failed, NodeContext, Pause, error_tail
from keelson_mcp.features.workflows.nodes import models
from keelson_mcp.features.workflows.nodes.memory import with_recall, write_back
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.validation import ArgumentValidator


async def run_node(ctx: NodeContext) -> Done:
    ctx = await with_recall(ctx)
    try:
        done = await _run_checked(ctx)
    except Refusal as failure:
        output = failure.output if isinstance(failure, Failed) else ""
        await write_back(ctx, output, succeeded=False)
        raise
    await write_back(ctx, done.output, succeeded=True)
    return done


async def _run_checked(ctx: NodeContext) -> Done:
    milliseconds = ctx.node.timeout if isinstance(ctx.node, ModelNode | ToolNode) else None
    try:
        async with asyncio.timeout(milliseconds and milliseconds / 1000):
            done = await _dispatch(ctx)
    except TimeoutError:
        raise Failed("timeout", f"The node timed out after {milliseconds:g} ms.") from None
    if ctx.node.output_schema is not None:
        _check_output(ctx.node.output_schema, done.output)
    return done


async def _dispatch(ctx: NodeContext) -> Done:
    match node := ctx.node:
        case BashNode():
            return await ctx.workspace.bash(ctx, node.bash, node.timeout / 1000)
        case ScriptNode():
            return await ctx.workspace.script(ctx)
        case PromptNode() | CommandNode():
            return await models.prompt(ctx, node)
        case LoopNode():
            return await models.loop(ctx, node)
        case ToolNode():
            return await _tool(ctx, node)
        case ApprovalNode():
            return await _approval(ctx, node)
        case CancelNode():
            raise Failed("run_cancelled", substitute(node.cancel, ctx.values))


async def _tool(ctx: NodeContext, node: ToolNode) -> Done:
    tool = await ctx.core.registry.resolve(node.tool, ctx.call.caller)
    schema = tool.spec.definition.get("inputSchema")
    arguments = substitute_value(node.arguments, ctx.values, schema if isinstance(schema, dict) else None)
    try:
        result = await ctx.core.executor.call(ctx.call.nested(node.tool, arguments))
    except RpcError as error:
        raise Failed("tool_failed", f"{node.tool} failed: {error.message}") from None
    except Refusal as refusal:
        if refusal.code != "run_cancelled":
            raise
        # A child run was cancelled, not this one, which continues by its trigger rules.
        raise Failed("child_cancelled", refusal.message) from None
    output = _output_of(result)
    ctx.log.write("stdout", output)
    if result.get("isError") and output != text_of(result):
        ctx.log.write("stderr", text_of(result))
    if result.get("isError"):
        detail = error_tail(ctx.core.redactor.runs.apply(text_of(result)))
        raise Failed("tool_failed", f"{node.tool} failed: {detail}", output=output)
    if others := sorted({str(part.get("type")) for part in result.get("content", ())} - {"text"}):
        ctx.report(
            "warning", f"{node.tool} also returned {' and '.join(others)} content, which is no output."
        )
    return Done(output)


async def _approval(ctx: NodeContext, node: ApprovalNode) -> Done:
    approval, answer = node.approval, ctx.answer
    if answer and answer.decision == "approve":
        return Done(answer.text if approval.capture_response else "")
    reworks = answer.state.get("reworks", 0) + 1 if answer else 0
    if answer:
        if approval.on_reject is None or reworks > approval.on_reject.max_attempts:
            raise Failed("rejected", f"It was rejected. {answer.text}".strip(), output=answer.text)
        values = replace(ctx.values, extra={"REJECTION_REASON": answer.text})
        await models.turn(ctx, ModelNode(id=node.id), substitute(approval.on_reject.prompt, values), None)
    raise Pause(substitute(approval.message, ctx.values), {"reworks": reworks})


def _output_of(result: Json) -> str:
    """Return the structured content as JSON, or the text if that content only wraps the text."""
    text, value = text_of(result), result.get("structuredContent")
    wraps_text = value == text or (isinstance(value, dict) and list(value.values()) == [text])
    return text if value is None or wraps_text else to_text(value, compact=True)


def _check_output(schema: Json, output: str) -> None:
    try:
        value: Any = decode(output)
    except (ValueError, RecursionError):
        value = output
    check = ArgumentValidator(schema)
    # The output `42` is valid both as a number and as a string.
    if (problems := check.faults(value)) and (schema.get("type") != "string" or check.faults(output)):
        raise Failed("output_schema", f"The output does not meet output_schema: {problems}.", output=output)
