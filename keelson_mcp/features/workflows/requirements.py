"""Finds what a valid workflow needs and this caller lacks: providers, tools, programs and a repository.

It runs no node and no model. These are warnings, since the file may be meant for another machine, and an
earlier node may install a program.
"""

import re
import shutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Workplace
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.feature import ModelsFeature
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS
from keelson_mcp.features.models.toolbox import require_tool
from keelson_mcp.features.workflows.format import shell_syntax
from keelson_mcp.features.workflows.format.definition import (
    ApprovalNode,
    ModelNode,
    Node,
    ScriptNode,
    ToolNode,
    Workflow,
)
from keelson_mcp.features.workflows.format.problems import FormatFinding, Keys
from keelson_mcp.features.workflows.nodes.models import choose_provider
from keelson_mcp.features.workflows.workspace.grants import grants_for
from keelson_mcp.features.workflows.workspace.work_area import project_of, repository_of
from keelson_mcp.guardian.launch import search_path_of

_BUILTINS = frozenset(
    re.findall(
        r"\w+",
        """alias bg bind break builtin caller case cd command compgen complete continue coproc declare dirs
        disown echo enable eval exec exit export false fg for function getopts hash help history jobs kill let
        local mapfile popd printf pushd pwd read readarray readonly return select set shift shopt source
        suspend test times trap true type typeset ulimit umask unalias unset wait""",
    )
)
_LOOKUPS = {"command", "type", "which", "hash"}
_PROGRAM = re.compile(r"\w[\w.+-]*", re.ASCII)
_BUNDLED = {"uv": None, "forge": "gh"}
"""The programs that every run is given, and what each of them needs."""


async def missing(
    core: Core, workflow: Workflow, caller: Caller, provider: str | None
) -> list[FormatFinding]:
    """Each thing that is missing, at its first use. `provider` is the one that a run would be given."""
    # Some tools exist only for a caller with a workplace. This one grants nothing, as no tool is called.
    run = replace(caller.delegate("workflow", workflow.name), place=Workplace(Path("/"), (), (), False))
    checks = _Checks(core, workflow, run, provider)
    first: dict[str, FormatFinding] = {}
    async for finding in checks.findings():
        first.setdefault(finding.message, finding)
    return list(first.values())


@dataclass(frozen=True)
class _Checks:
    core: Core
    workflow: Workflow
    caller: Caller
    provider: str | None

    async def findings(self) -> AsyncIterator[FormatFinding]:
        workflow, has_own_path = self.workflow, False
        await self.core.settings.refresh()
        try:
            grants = grants_for(self.core.settings.config.workflows, workflow, project_of(self.caller))
            has_own_path = "PATH" in grants.env
            if workflow.requiresProject or workflow.worktree.enabled:
                repository_of(self.caller, f"The workflow {workflow.name}")
        except Refusal as refusal:
            yield _warning(("name",), refusal)
        for index, node in enumerate(workflow.nodes):
            at: Keys = ("nodes", index)
            try:
                await self._check_provider(node)
            except Refusal as refusal:
                yield _warning((*at, "provider"), refusal)
            async for finding in self._tools(node, at):
                yield finding
            for finding in () if has_own_path else self._programs(node, at):
                yield finding

    async def _check_provider(self, node: Node) -> None:
        reworks = isinstance(node, ApprovalNode) and node.approval.on_reject
        if isinstance(node, ModelNode) or reworks:
            asking = node if isinstance(node, ModelNode) else ModelNode(id=node.id)
            id = choose_provider(self.core, self.workflow, asking, self.provider)
            await self.core.features[ModelsFeature].providers().check_installed(id, self.caller.env)

    async def _tools(self, node: Node, at: Keys) -> AsyncIterator[FormatFinding]:
        registry = self.core.registry
        if isinstance(node, ToolNode):
            try:
                await registry.resolve(node.tool, self.caller)
            except Refusal as refusal:
                yield _warning((*at, "tool"), refusal)
        elif isinstance(node, ModelNode):
            model = self.caller.delegate("model", self.provider or "")
            for index, pattern in enumerate(node.allowed_tools or ()):
                try:
                    if pattern not in FILE_AND_SHELL_TOOLS:
                        await registry.prefetch(model)
                        await require_tool(registry, pattern, model)
                except Refusal as refusal:
                    yield _warning((*at, "allowed_tools", index), refusal)

    def _programs(self, node: Node, at: Keys) -> Iterator[FormatFinding]:
        path = ":".join(search_path_of(self.caller.env))
        uses: list[tuple[Keys, str, re.Match[str] | None]]
        if isinstance(node, ScriptNode):
            uses = [(("runtime",), node.runtime, None)]
        else:
            sources = node.sources(self.workflow.files)
            uses = [(keys, use[0], use) for keys, source in sources for use in programs_in(source)]
        for keys, name, match in uses:
            program = _BUNDLED.get(name, name)
            if program and not any(shutil.which(each, path=path) for each in {name, program}):
                which = f"`{name}`" if program == name else f"`{program}`, which `{name}` runs,"
                message = f"The program {which} is not on the caller's PATH."
                yield FormatFinding((*at, *keys), message, "Install it.", False, match)


def programs_in(source: str) -> Iterator[re.Match[str]]:
    """The programs that bash would look up, until it changes its PATH or loads functions from elsewhere.

    Those that the source tests for, as with `command -v`, are left out.
    """
    commands, _ = shell_syntax.parse(source)
    excused = {word for c in commands if c.name in ("function", *_LOOKUPS) for word in c.arguments}
    for command in commands:
        words = (*command.assignments, *command.arguments)
        if command.name in ("source", ".", "eval") or any(w.startswith(("PATH=", "PATH+=")) for w in words):
            return
        match = _PROGRAM.fullmatch(source, command.offset, command.offset + len(command.name))
        if match and command.name not in _BUILTINS and command.name not in excused:
            yield match


def _warning(keys: Keys, refusal: Refusal) -> FormatFinding:
    return FormatFinding(keys, refusal.message, refusal.remedy, fatal=False)
