"""Overrides for the user's Codex config, so that Codex keeps their login but runs nothing itself."""

from collections.abc import Iterator

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.features.models.vendor import Setup

KEY_VARIABLE = "KEELSON_CODEX_KEY"
NO_ENVIRONMENT: Json = {"environments": []}
"""With no execution environment, none of Codex's tools has files or a shell to reach. Some models are
offered `apply_patch` all the same, and it fails."""

_FEATURES_OFF = """
    apps browser_use computer_use goals hooks image_generation memories multi_agent multi_agent_v2 plugins
    shell_snapshot shell_tool skill_mcp_dependency_install skill_search sleep_tool tool_suggest view_image
    unbounded_connection_retries
"""
_SETTINGS: Json = {f"features.{name}": False for name in _FEATURES_OFF.split()} | {
    "agents.enabled": False,
    "approval_policy": "never",
    "notify": [],
    "project_doc_max_bytes": 0,
    "project_root_markers": [],  # So no folder above ours is taken for a project.
    "skills.bundled.enabled": False,
    "skills.include_instructions": False,
    "tools.experimental_request_user_input.enabled": False,
    "web_search": "disabled",
    # These describe Codex's own sandbox, and would tell the model that it may change nothing.
    "include_environment_context": False,
    "include_permissions_instructions": False,
}


def arguments(setup: Setup) -> Iterator[str]:
    settings = dict(_SETTINGS)
    if setup.base_url or setup.api_key:
        # Codex never sends the user's login to a custom provider.
        endpoint = {"name": setup.id, "base_url": setup.base_url, "env_key": setup.api_key and KEY_VARIABLE}
        settings |= {f"model_providers.keelson.{key}": value for key, value in endpoint.items() if value}
        settings["model_provider"] = "keelson"
    yield from (f"--config={key}={to_text(value)}" for key, value in settings.items())
    yield "app-server"


def confinement(effective: Json) -> Json:
    """A thread's settings. Tables merge, so each of the user's MCP servers is switched off by name."""
    servers = {name: {"enabled": False} for name in effective.get("mcp_servers") or {}}
    return {"sandbox": "read-only", "approvalPolicy": "never", "config": {"mcp_servers": servers}}
