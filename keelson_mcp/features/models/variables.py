"""Expands the `${…}` variables in a provider's entry."""

from collections.abc import Mapping

from keelson_mcp.contract.caller import Project
from keelson_mcp.settings.home import Home
from keelson_mcp.tools.config_variables import ConfigVariables


def config_variables(
    home: Home, id: str, env: Mapping[str, str], project: Project | None = None
) -> ConfigVariables:
    return ConfigVariables(id, "provider", home.root / "providers" / id, env, project)
