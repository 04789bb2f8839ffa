"""The `[profiles.NAME]` tables of `config.toml`. `tools.profiles` applies them."""

from typing import Annotated

from pydantic import Field

from keelson_mcp.settings.base import BUILTIN_GROUPS, BuiltinGroup, Id, Section
from keelson_mcp.settings.policy import ToolPattern

ProfileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")]


class Profile(Section):
    """A part of what the host serves. A key that is left out narrows nothing."""

    servers: list[Id] | None = None
    """The only servers and ribs."""
    builtins: list[BuiltinGroup] | None = None
    """The only groups of built-in tools. Each one that is named is listed whole."""
    tools: list[ToolPattern] | None = None
    """Patterns for the only tools, among those of `servers` and `builtins`."""
    disabled_tools: list[ToolPattern] = []
    read_only: bool = False

    def includes(self, id: str) -> bool:
        """Whether it has this server, rib or built-in group."""
        if id in BUILTIN_GROUPS:
            return self.builtins is None or id in self.builtins
        return self.servers is None or id in self.servers
