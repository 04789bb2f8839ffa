"""The `doctor` checks for coding agents. The CLI runs them itself, so they need no host."""

from collections.abc import Mapping
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.feature import Finding
from keelson_mcp.features.agents.connect.health import ConnectionHealth, check_connections
from keelson_mcp.settings.home import Home


def check_agents(home: Home, env: Mapping[str, str], folder: Path, url: str | None) -> list[Json]:
    """Report how each installed agent is connected. `url` is the running host's, if there is one."""
    try:
        connections = check_connections(home, env, folder, url)
    except Refusal as refusal:
        unchecked = Finding("note", "They are not checked until the config loads.")
        return [(unchecked if refusal.code == "bad_config" else Finding.of(refusal)).row("clients")]
    installed = [each for each in connections if each.state != "not installed"]
    return [_finding(each).row(f"client {each.client}") for each in installed]


def _finding(health: ConnectionHealth) -> Finding:
    if health.state == "connected":
        return Finding("ok", f"Connected by {health.transport}, in {health.file}.")
    if health.state == "broken":
        return Finding("problem", health.problem, health.fix)
    return Finding("note", "It is installed, but not connected.", health.fix)
