"""The nodes that ask a model: prompt, command, loop, and an approval's `on_reject`."""

import asyncio
from dataclasses import replace
from fnmatch import fnmatchcase

from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.contract.provider import Event, Notice, Reply, Request, Text, ToolUse, Turns
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.feature import ModelsFeature
from keelson_mcp.features.workflows.format.definition import (
    CommandNode,
    LoopNode,
    ModelNode,
    PromptNode,
    Workflow,
)
from keelson_mcp.features.workflows.format.node_options import Loop
from keelson_mcp.features.workflows.format.substitution import substitute
from keelson_mcp.features.workflows.node_context import Done, Failed, NodeContext, Pause
from keelson_mcp.features.workflows.nodes.memory import system_prompt
from keelson_mcp.features.workflows.nodes.replies import json_in, signals, without_signal
from keelson_mcp.tools.validation import ArgumentValidator

UNTIL_BASH_SECONDS = 120


def _providers(core: Core) -> Turns:
    return core.features[ModelsFeature].providers()


def preflight(core: Core, workflow: Workflow, override: str | None) -> None:
    """Refuse a run that is certain to fail at a model node, before any other node has an effect."""
    if override is not None:
        _providers(core).provider_for(override)
    for node in workflow.nodes:
        if isinstance(node, ModelNode) and node.when is None:
            choose_provider(core, workflow, node, override)


def choose_provider(core: Core, workflow: Workflow, node: ModelNode, override: str | None) -> str:
    chosen = _providers(core).provider_for(override or node.provider or workflow.provider)
    if workflow.provider_required and workflow.provider not in (None, chosen):
        message = f"The workflow {workflow.name} requires the provider {workflow.provider}, not {chosen}."
        raise Refusal("provider_required", message, "Run it without another provider.")
    return chosen


def _choose_model(ctx: NodeContext, node: ModelNode, provider: str) -> str | None:
    """Under the run's own provider, another vendor's model becomes a tier."""
    model, named = node.model or ctx.workflow.model, node.provider or ctx.workflow.provider
    if model is None or ctx.provider in (None, named) or provider in node.model_by_provider:
        return model
    if tier := ctx.core.features[ModelsFeature].providers().tier_for(model, provider, named):
        ctx.report("warning", f"{model} is another vendor's model, so {provider} uses its {tier} tier.")
    return tier or model


async def turn(ctx: NodeContext, node: ModelNode, prompt: str, session: str | None) -> Reply:
    workflow = ctx.workflow
    own = node.systemPrompt and substitute(node.systemPrompt, ctx.values)
    provider = choose_provider(ctx.core, workflow, node, ctx.provider)
    request = Request(
        prompt,
        ctx.call,
        place=ctx.workspace.place,
        provider=provider,
        model=_choose_model(ctx, node, provider),
        model_by_provider=node.model_by_provider,
        system=await system_prompt(ctx, own),
        effort=node.effort or workflow.effort,
        options=node.model_dump(include={"thinking", "hooks"}, exclude_none=True),
        session=session,
        allowed_tools=node.allowed_tools,
        denied_tools=node.denied_tools,
        idle_seconds=node.idle_timeout / 1000,
        labels={"source": "workflow", "workflow": workflow.name, "run": ctx.run_id, "node": node.id},
    )

    def on_event(event: Event) -> None:
        match event:
            case Text(text):
                ctx.log.write("stdout", text)
                ctx.report("chunk", text)
            case ToolUse(name, _, ok):
                line = f"{name} {'succeeded' if ok else 'failed'}"
                ctx.log.write("stderr", f"{line}\n")
                ctx.report("log", line)
            case Notice(_, text):
                ctx.report("warning", text)

    reply = await _providers(ctx.core).run(request, on_event)
    ctx.log.flush()
    if not reply.text.strip():
        raise Failed("blank_reply", f"The model of {reply.provider} gave a blank reply.")
    if node.fail_on_tool_error and (failed := [use.name for use in reply.tool_uses if not use.ok]):
        raise Failed("tool_error", f"The model's call of {failed[0]} failed.", output=reply.text)
    return reply


async def prompt(ctx: NodeContext, node: PromptNode | CommandNode) -> Done:
    template = node.prompt if isinstance(node, PromptNode) else ctx.workflow.files[node.file]
    prompt = substitute(template.strip(), ctx.values)
    schema = node.output_format
    request = (
        "" if schema is None else f"\n\nReply with only JSON that meets this JSON Schema:\n{to_text(schema)}"
    )
    reply = await turn(ctx, node, prompt + request, _shared_session(ctx, node))
    _require_tools(node, [use.name for use in reply.tool_uses if use.ok], reply.text)
    if schema is None:
        return Done(reply.text, reply.session)
    try:
        return _structured(reply, schema)
    except Failed as miss:
        ctx.report("log", f"{miss.message} Asking once more.")
        history = "" if reply.session else f"{prompt}\n\nYou replied:\n{reply.text}\n\n"
        correction = history + miss.message + request
    return _structured(await turn(ctx, node, correction, reply.session), schema)


def _structured(reply: Reply, schema: Json) -> Done:
    if (found := json_in(reply.text)) is None:
        message = "The reply holds no JSON, which output_format wants."
        raise Failed("output_format", message, output=reply.text)
    if problems := ArgumentValidator(schema).faults(decode(found)):
        message = f"The reply does not meet output_format: {problems}."
        raise Failed("output_format", message, output=reply.text)
    return Done(found, reply.session)


async def loop(ctx: NodeContext, node: LoopNode) -> Done:
    loop, answer = node.loop, ctx.answer
    state: Json = answer.state if answer else {"session": _shared_session(ctx, node)}
    passes, output, used = state.get("passes", 0), state.get("output", ""), state.get("used", [])
    session = state["session"]
    if answer and answer.decision == "reject":
        message = f"The loop was rejected after pass {passes}. {answer.text}".strip()
        raise Failed("rejected", message, output=output)
    user_input = answer.text if answer else ""
    while passes < loop.max_iterations:
        passes += 1
        values = replace(ctx.values, extra={"LOOP_PREV_OUTPUT": output, "LOOP_USER_INPUT": user_input})
        carried = None if loop.fresh_context and passes > 1 else session
        reply = await turn(ctx, node, substitute(loop.prompt, values), carried)
        output, session = without_signal(reply.text, loop.until), reply.session
        used = sorted({*used, *(use.name for use in reply.tool_uses if use.ok)})
        extra = {"LOOP_PREV_OUTPUT": output, "LOOP_USER_INPUT": user_input}
        if signals(reply.text, loop.until) or await _passes_check(ctx, loop, extra):
            _require_tools(node, used, output)
            return Done(output, session)
        if loop.interactive and passes < loop.max_iterations:
            message = substitute(loop.gate_message or "", replace(ctx.values, extra=extra))
            raise Pause(message, {"passes": passes, "output": output, "session": session, "used": used})
        user_input = ""
        await asyncio.sleep(0)  # A provider that never awaits must not block the event loop.
    message = f"The loop did not reach {loop.until!r} in its {loop.max_iterations} iterations."
    raise Failed("loop_exhausted", message, "Raise max_iterations, or narrow the task.", output=output)


def _shared_session(ctx: NodeContext, node: ModelNode) -> str | None:
    if node.context == "shared" and ctx.session is None:
        ctx.report("warning", f"{node.id} has `context: shared`, but no model node ran before it.")
    return ctx.session if node.context == "shared" else None


def _require_tools(node: ModelNode, used: list[str], output: str) -> None:
    for wanted in node.require_tool_call:
        if not any(fnmatchcase(name, wanted) or name.endswith(f"__{wanted}") for name in used):
            raise Failed("tool_not_called", f"The model made no successful call of {wanted}.", output=output)


async def _passes_check(ctx: NodeContext, loop: Loop, env: dict[str, str]) -> bool:
    if loop.until_bash is None:
        return False
    try:
        await ctx.workspace.bash(ctx, loop.until_bash, UNTIL_BASH_SECONDS, env)
    except Failed as failure:
        if failure.code != "exit_status":
            raise
        return False
    return True
