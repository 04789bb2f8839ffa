"""Decides what a chat's model may use. By default it has an agent's tools and can read the checkout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from keelson_mcp.contract.caller import Caller, Workplace
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS, RENAME_TOOL, UNDO_TOOL
from keelson_mcp.guardian import Launch, Sandbox

# Saving a workflow amounts to having a shell.
WRITING = ("Write", "Edit", "Bash", UNDO_TOOL, RENAME_TOOL, "mcp__workflow__save")


@dataclass(frozen=True)
class TurnPermissions:
    """What the operator allows for one turn."""

    tools: Sequence[str] | None = None
    """Patterns of host tools. None means an agent's tools. Empty also removes the file and shell tools."""
    write: bool = False

    def __post_init__(self) -> None:
        if self.write and self.tools is not None and not self.tools:
            raise Refusal("bad_arguments", "A model with no tools cannot write.", "Give one of the two.")
        writing = (*WRITING, FILE_AND_SHELL_TOOLS["Edit"], FILE_AND_SHELL_TOOLS["Bash"])
        for name in self.tools or ():
            if not self.write and name in writing:
                raise Refusal("bad_arguments", f"{name} can change the checkout.", "Add --write to allow it.")


@dataclass(frozen=True)
class ChatTools:
    place: Workplace | None = None
    allowed: Sequence[str] = ()
    denied: Sequence[str] = ()
    notice: str | None = None
    """Why the model has no file and shell tools, although they were wanted."""


async def chat_tools(core: Core, permissions: TurnPermissions, caller: Caller) -> ChatTools:
    if permissions.tools is not None and not permissions.tools:
        return ChatTools()
    place = notice = None
    allowed, denied = [*(permissions.tools or ["mcp__*"])], [] if permissions.write else [*WRITING]
    try:
        place = await _workplace(core, caller, permissions.write)
        allowed = [*FILE_AND_SHELL_TOOLS, *allowed]
    except Refusal as refusal:
        if permissions.write:
            raise
        notice = f"The model has no files here. {refusal.message}"
        denied += FILE_AND_SHELL_TOOLS
    if permissions.tools is None:
        await core.registry.prefetch(caller)
        agent, specs = replace(caller, kind="client"), (tool.spec for tool in core.registry.tools(caller))
        denied += [spec.name for spec in specs if not core.registry.lists(spec, agent)]
        denied += core.settings.config.expose.hide  # For a server that is still being listed.
    return ChatTools(place, allowed, denied, notice)


async def _workplace(core: Core, caller: Caller, write: bool) -> Workplace:
    """The checkout, if a sandbox could grant it. That rules out the user's home and the folders above."""
    if (project := caller.project) is None:
        raise Refusal("no_project", "This connection has no project.")
    folders = (project.checkout, *project.git_dirs)
    sandbox = Sandbox(write=folders) if write else Sandbox(read=folders)
    unused_home = core.home.root / "chat"
    try:
        await core.guardian.vet(Launch(("chat",), project.checkout, {}, unused_home, sandbox, caller.env))
    except Refusal as refusal:
        raise Refusal(refusal.code, refusal.message, "Run `chat --write` in a project's folder.") from None
    return Workplace(project.checkout, folders, sandbox.write)
