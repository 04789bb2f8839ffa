"""The nodes that ask a model: prompt, command, loop, and an approval's `on_reject`."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

from keelson_mcp.contract.json import decode, to_text
from keelson_mcp.contract.memory import Memories
from keelson_mcp.contract.provider import Event, Notice, Reply, Request, Text, ToolUse, Turns
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.blocks import Loop
from keelson_mcp.features.workflows.format.definition import (
    CommandNode,
    LoopNode,
    ModelNode,
    PromptNode,
    Workflow,
)
from keelson_mcp.features.workflows.format.substitution import substitute
from keelson_mcp.features.workflows.node_context import Done, Failed, NodeContext, Pause
from keelson_mcp.features.workflows.nodes.memory import system_prompt
from keelson_mcp.features.workflows.nodes.replies import json_in, signals, without_signal
from keelson_mcp.tools.validation import ArgumentValidator

UNTIL_BASH_SECONDS = 120


class ModelNodes:
    def __init__(self, turns: Callable[[], Turns], memories: Callable[[], Memories]) -> None:
        self._turns = turns
        self._memories = memories

    def provider(self, workflow: Workflow, node: ModelNode, override: str | None) -> str:
        chosen = self._turns().provider_for(override or node.provider or workflow.provider)
        if workflow.provider_required and workflow.provider not in (None, chosen):
            message = f"The workflow {workflow.name} requires the provider {workflow.provider}, not {chosen}."
            raise Refusal("provider_required", message, "Run it without another provider.")
        return chosen

    async def turn(self, step: NodeContext, node: ModelNode, prompt: str, session: str | None) -> Reply:
        workflow = step.workflow
        own = node.systemPrompt and substitute(node.systemPrompt, step.values)
        request = Request(
            prompt,
            step.call,
            place=step.site.place,
            provider=self.provider(workflow, node, step.provider),
            model=node.model or workflow.model,
            model_by_provider=node.model_by_provider,
            system=await system_prompt(self._memories, step, own),
            effort=node.effort or workflow.effort,
            options=node.model_dump(include={"thinking", "hooks"}, exclude_none=True),
            session=session,
            allowed_tools=node.allowed_tools,
            denied_tools=node.denied_tools,
            idle_seconds=node.idle_timeout / 1000,
            labels={"source": "workflow", "workflow": workflow.name, "run": step.run_id, "node": node.id},
        )

        def hear(event: Event) -> None:
            match event:
                case Text(text):
                    step.say("chunk", text)
                case ToolUse(name, _, ok):
                    step.say("log", f"{name} {'succeeded' if ok else 'failed'}")
                case Notice(_, text):
                    step.say("warning", text)

        reply = await self._turns().run(request, hear)
        if not reply.text.strip():
            raise Failed("blank_reply", f"The model of {reply.provider} gave a blank reply.")
        if node.fail_on_tool_error and (failed := [use.name for use in reply.tool_uses if not use.ok]):
            raise Failed("tool_error", f"The model's call of {failed[0]} failed.", output=reply.text)
        return reply

    async def prompt(self, step: NodeContext, node: PromptNode | CommandNode) -> Done:
        template = node.prompt if isinstance(node, PromptNode) else step.workflow.files[node.file]
        prompt = substitute(template.strip(), step.values)
        if node.output_format is not None:
            prompt += f"\n\nReply with only JSON that meets this JSON Schema:\n{to_text(node.output_format)}"
        reply = await self.turn(step, node, prompt, _inherited(step, node))
        _require_tools(node, [use.name for use in reply.tool_uses if use.ok], reply.text)
        if node.output_format is None:
            return Done(reply.text, reply.session)
        if (found := json_in(reply.text)) is None:
            raise Failed(
                "output_format", "The reply holds no JSON, which output_format wants.", output=reply.text
            )
        if problems := ArgumentValidator(node.output_format).faults(decode(found)):
            raise Failed(
                "output_format", f"The reply does not meet output_format: {problems}.", output=reply.text
            )
        return Done(found, reply.session)

    async def loop(self, step: NodeContext, node: LoopNode) -> Done:
        loop, answer = node.loop, step.answer
        state = (
            answer.state
            if answer
            else {"passes": 0, "output": "", "session": _inherited(step, node), "used": []}
        )
        passes, output, session, used = (state[key] for key in ("passes", "output", "session", "used"))
        if answer and answer.decision == "reject":
            raise Failed(
                "rejected", f"The loop was rejected after pass {passes}. {answer.text}".strip(), output=output
            )
        heard = answer.text if answer else ""
        while passes < loop.max_iterations:
            passes += 1
            values = replace(step.values, extra={"LOOP_PREV_OUTPUT": output, "LOOP_USER_INPUT": heard})
            carried = None if loop.fresh_context and passes > 1 else session
            reply = await self.turn(step, node, substitute(loop.prompt, values), carried)
            output, session = without_signal(reply.text, loop.until), reply.session
            used = sorted({*used, *(use.name for use in reply.tool_uses if use.ok)})
            extra = {"LOOP_PREV_OUTPUT": output, "LOOP_USER_INPUT": heard}
            if signals(reply.text, loop.until) or await _passes_check(step, loop, extra):
                _require_tools(node, used, output)
                return Done(output, session)
            if loop.interactive and passes < loop.max_iterations:
                message = substitute(loop.gate_message or "", replace(step.values, extra=extra))
                raise Pause(message, {"passes": passes, "output": output, "session": session, "used": used})
            heard = ""
            await asyncio.sleep(0)  # A provider that never waits must not hold the host.
        message = f"The loop did not reach {loop.until!r} in its {loop.max_iterations} iterations."
        raise Failed("loop_exhausted", message, "Raise max_iterations, or narrow the task.", output=output)


def _inherited(step: NodeContext, node: ModelNode) -> str | None:
    if node.context == "shared" and step.session is None:
        step.say("warning", f"{node.id} has `context: shared`, but no model node ran before it.")
    return step.session if node.context == "shared" else None


def _require_tools(node: ModelNode, used: list[str], output: str) -> None:
    for wanted in node.require_tool_call:
        if not any(fnmatchcase(name, wanted) or name.endswith(f"__{wanted}") for name in used):
            raise Failed("tool_not_called", f"The model made no successful call of {wanted}.", output=output)


async def _passes_check(step: NodeContext, loop: Loop, env: dict[str, str]) -> bool:
    if loop.until_bash is None:
        return False
    try:
        await step.site.bash(step, loop.until_bash, UNTIL_BASH_SECONDS, env)
    except Failed as failure:
        if failure.code != "exit_status":
            raise
        return False
    return True
