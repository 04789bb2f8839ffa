"""What `keelson-mcp doctor` says of the coding agents. The CLI runs this itself, with or without a host."""

from collections.abc import Mapping
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.feature import Finding
from keelson_mcp.settings.home import Home


def check_agents(home: Home, env: Mapping[str, str], folder: Path, url: str | None) -> list[Json]:
    """How each installed agent is connected. It needs no host; `url` is that of one that runs."""
    from keelson_mcp.features.agents.connect.health import wiring

    try:
        wirings = wiring(home, env, folder, url)
    except Refusal as refusal:
        unchecked = Finding("note", "They are not checked until the config loads.")
        return [(unchecked if refusal.code == "bad_config" else Finding.of(refusal)).row("clients")]
    findings = {
        each: {
            "connected": Finding("ok", f"Connected by {each.transport}, in {each.file}."),
            "broken": Finding("problem", each.problem, each.fix),
            "not connected": Finding("note", "It is installed, but not connected.", each.fix),
        }.get(each.state)
        for each in wirings
    }
    return [finding.row(f"client {each.client}") for each, finding in findings.items() if finding]
