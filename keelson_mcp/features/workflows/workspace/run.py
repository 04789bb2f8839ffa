"""One run's workspace. It runs shell and script nodes, and turns their exits into outputs or failures."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keelson_mcp.contract.caller import CommandResult, Project, Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.definition import ScriptNode, Workflow
from keelson_mcp.features.workflows.format.substitution import substitute_round
from keelson_mcp.features.workflows.node_context import Done, Failed, NodeContext, error_tail
from keelson_mcp.features.workflows.workspace import run_variables
from keelson_mcp.features.workflows.workspace.log import OutputLog
from keelson_mcp.features.workflows.workspace.node_env import (
    MAX_VALUE_BYTES,
    NodeEnv,
    build_env,
    node_variables,
    run_variables_for,
)
from keelson_mcp.features.workflows.workspace.shell import MAX_OUTPUT_BYTES, CommandOutcome
from keelson_mcp.features.workflows.workspace.work_area import WorkArea
from keelson_mcp.guardian.denials.messages import summary
from keelson_mcp.system.terminal_text import without_escapes

_SMALL = 64 * 1024


class RunWorkspace:
    """`notes` lists the problems that did not prevent opening it, such as a failed install."""

    def __init__(self, area: WorkArea, notes: Sequence[str] = ()) -> None:
        self._area, self.notes = area, list(notes)
        self._written: dict[str, str] = {}
        self._writing = asyncio.Lock()
        self._given, self._closed = str(area.folders.given), False
        artifacts = str(self.artifacts)
        self._env = {"ARTIFACTS_DIR": artifacts, "KEELSON_ARTIFACTS_DIR": artifacts}

    @property
    def record(self) -> Json:
        return self._area.location.record

    @property
    def project(self) -> Project | None:
        return self._area.location.node_project

    @property
    def place(self) -> Workplace:
        return replace(self._area.place, run=self._command)

    @property
    def artifacts(self) -> Path:
        return self._area.folders.artifacts

    async def variables(self, run_id: str, workflow: Workflow, inputs: Mapping[str, Any]) -> dict[str, str]:
        return await run_variables.find(run_id, workflow, inputs, self._area)

    async def bash(
        self, ctx: NodeContext, source: str, seconds: float, env: Mapping[str, str] | None = None
    ) -> Done:
        texts = node_variables(ctx.values, ctx.workflow.waits_for[ctx.node.id]) | dict(env or {})
        texts |= run_variables_for(source, ctx.values, bash=True)
        given = build_env(texts, source, self._given, bash=True)
        source = given.prelude + substitute_round(source, ctx.values)
        program = ("-c", source) if _is_short(source) else (self._as_file(given, source, ".sh"),)
        return Done(await self._run(ctx, ("bash", *program), seconds, given))

    async def script(self, ctx: NodeContext) -> Done:
        node = ctx.node
        assert isinstance(node, ScriptNode)
        key = node.file(files := ctx.workflow.files)
        source = substitute_round(files[key] if key else node.script, ctx.values)
        texts = node_variables(ctx.values, ctx.workflow.waits_for[node.id])
        texts |= run_variables_for(source, ctx.values, bash=False)
        given = build_env(texts, source, self._given, bash=False)
        program: tuple[str, ...]
        if node.runtime == "uv":
            inline = key is None and _is_short(source)  # A file may list its own dependencies.
            program = ("python", "-c", source) if inline else (self._as_file(given, source, ".py"),)
            argv = ("uv", "run", *(f"--with={dep}" for dep in node.deps), *program)
        else:  # Only source that is given inline can import the project's packages.
            program = ("-e", source) if _is_short(source) else (self._as_file(given, source, ".ts"),)
            argv = ("bun", "--no-env-file", *program)
        return Done((await self._run(ctx, argv, node.timeout / 1000, given)).removesuffix("\n"))

    async def _command(self, argv: Sequence[str], seconds: float, hidden: tuple[Path, ...]) -> CommandResult:
        """Run a command for a tool that a model node or a tool node calls."""
        if self._closed:
            raise Refusal("run_ended", "The run has ended.")
        outcome = await self._area.shell.run(argv, self.place.cwd, seconds, self._env, hidden=hidden)
        cut = b"\n[cut: the start of stderr was not kept]\n" if outcome.stderr_cut else b""
        output = (outcome.stdout + cut + outcome.stderr).decode(errors="replace")
        if outcome.ending in ("overflowed", "lost"):
            failed = self._failure(argv[0], outcome, seconds, output)
            raise Refusal(failed.code, failed.message, failed.remedy)
        if denied := await self._denied(outcome):
            output += f"\n{denied}"
        return CommandResult(outcome.status if outcome.ending == "exited" else None, output)

    async def _denied(self, outcome: CommandOutcome) -> str:
        plan = await self._area.shell.plan()
        advice = summary(outcome.denials, plan, failed=not outcome.succeeded, table="[workflows.sandbox]")
        return self._area.mask_log(advice)

    def _as_file(self, given: NodeEnv, source: str, suffix: str) -> str:
        name = f"script_{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:16]}{suffix}"
        given.files[name] = source
        return f"{self._given}/{name}"

    async def _run(self, ctx: NodeContext, argv: Sequence[str], seconds: float, given: NodeEnv) -> str:
        area = self._area
        if self._closed:
            raise Refusal("run_ended", f"The run {ctx.run_id} has ended.")
        await self._write(given.files)
        for warning in given.warnings:
            ctx.report("warning", warning)
        log = OutputLog(ctx, area.mask_log)
        try:
            outcome = await area.shell.run(argv, area.place.cwd, seconds, self._env | given.env, log)
        finally:
            log.flush()
        output = outcome.stdout.decode(errors="replace")
        if outcome.ending == "exited" and "\ufffd" in output and output.encode() != outcome.stdout:
            ctx.report("warning", "The output is not UTF-8, so it has U+FFFD. Put bytes in $ARTIFACTS_DIR.")
        denied = await self._denied(outcome)
        if not outcome.succeeded:
            raise self._failure(argv[0], outcome, seconds, output, denied)
        if denied:
            ctx.report("warning", denied)
        return output

    async def _write(self, files: Mapping[str, str]) -> None:
        async with self._writing:
            new = {name: text for name, text in files.items() if self._written.get(name) != text}
            try:
                if len(new) <= 4 and sum(map(len, new.values())) <= _SMALL:  # Quicker than a thread's start.
                    self._area.folders.write_given(new)
                else:
                    await asyncio.to_thread(self._area.folders.write_given, new)
            except OSError as error:
                raise Refusal("bad_home", f"A node's files cannot be written: {error}.") from error
            self._written |= new

    def _failure(
        self, program: str, outcome: CommandOutcome, seconds: float, output: str, denied: str = ""
    ) -> Failed:
        stderr = self._area.mask_log(outcome.stderr.decode(errors="replace"))
        tail = error_tail(self._area.mask_log(without_escapes(stderr)).strip())
        detail = f": {tail}" if tail else "."
        match outcome.ending:
            case "overflowed":
                message = f"{program} printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB."
                return Failed("output_too_large", message, "Write it to a file in $ARTIFACTS_DIR instead.")
            case "timed_out":
                code, message = "timeout", f"{program} timed out after {seconds:g} s{detail}"
            case "lost":
                code, message, denied = "process_lost", f"The process that started {program} was killed.", ""
            case _ if outcome.status > 0:
                code, message = "exit_status", f"{program} exited with code {outcome.status}{detail}"
            case _:
                code, message = "exit_status", f"{program} died of signal {-outcome.status}{detail}"
        return Failed(code, message, denied, output=output)

    async def close(self, succeeded: bool) -> list[str]:
        """End every process, and say what is kept. Only a successful run is cleaned up."""
        if self._closed:
            return []
        self._closed, area = True, self._area
        area.folders.delete_given()
        if not succeeded:
            await area.shell.close()
            worktree = area.location.worktree
            return [f"The worktree {worktree.path} is kept for `resume`."] if worktree else []
        _, notes = await area.remove_worktree(keep_ignored=True)
        return notes + await area.tidy()


def _is_short(source: str) -> bool:
    return len(source.encode(errors="replace")) <= MAX_VALUE_BYTES
