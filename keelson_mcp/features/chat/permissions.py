"""What a chat's model may use: by default the tools that an agent has, and the checkout to read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from keelson_mcp.contract.caller import Caller, Workplace
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS
from keelson_mcp.guardian import Guardian, Launch, Sandbox
from keelson_mcp.tools.registry import Registry

# A model that may save a workflow has a shell.
WRITING = ("Write", "Edit", "Bash", "mcp__code__undo", "mcp__workflow__save")


@dataclass(frozen=True)
class TurnPermissions:
    """What the operator allows for one turn."""

    tools: Sequence[str] | None = None
    """Patterns of host tools. None is those that an agent has, and none at all takes the hands away too."""
    write: bool = False

    def __post_init__(self) -> None:
        if self.write and self.tools is not None and not self.tools:
            raise Refusal("bad_arguments", "A model with no tools cannot write.", "Give one of the two.")
        for name in self.tools or ():
            if not self.write and name in (
                *WRITING,
                FILE_AND_SHELL_TOOLS["Edit"],
                FILE_AND_SHELL_TOOLS["Bash"],
            ):
                raise Refusal("bad_arguments", f"{name} can change the checkout.", "Add --write to allow it.")


@dataclass(frozen=True)
class ChatTools:
    place: Workplace | None = None
    allowed: Sequence[str] = ()
    denied: Sequence[str] = ()
    remark: str | None = None
    """Why there are no hands, though they were wanted."""


async def reach_for(
    leave: TurnPermissions, caller: Caller, registry: Registry, guardian: Guardian
) -> ChatTools:
    if leave.tools is not None and not leave.tools:
        return ChatTools()
    place = remark = None
    hands: list[str] = []
    try:
        place, hands = await _workplace(caller, leave.write, registry, guardian), list(FILE_AND_SHELL_TOOLS)
    except Refusal as refusal:
        if leave.write:
            raise
        remark = f"The model has no files here. {refusal.message}"
    denied = [
        *(() if leave.write else WRITING),
        *(hand for hand in FILE_AND_SHELL_TOOLS if hand not in hands),
    ]
    if leave.tools is None:
        await registry.prefetch(caller)
        agent, specs = replace(caller, kind="client"), (tool.spec for tool in registry.tools(caller))
        denied += [spec.name for spec in specs if not registry.lists(spec, agent)]
        denied += registry.settings.config.expose.hide  # For a server that is still being listed.
    return ChatTools(place, [*hands, *(leave.tools or ["mcp__*"])], denied, remark)


async def _workplace(caller: Caller, write: bool, registry: Registry, guardian: Guardian) -> Workplace:
    """The checkout, if a child could be granted it. That rules out the user's home and all above it."""
    if (project := caller.project) is None:
        raise Refusal("no_project", "This connection has no project.")
    folders = (project.checkout, *project.git_dirs)
    sandbox = Sandbox(write=folders) if write else Sandbox(read=folders)
    unused_home = registry.settings.home.root / "chat"
    try:
        await guardian.vet(Launch(("chat",), project.checkout, {}, unused_home, sandbox, caller.env))
    except Refusal as refusal:
        raise Refusal(refusal.code, refusal.message, "Run `chat --write` in a project's folder.") from None
    return Workplace(project.checkout, folders, sandbox.write)
