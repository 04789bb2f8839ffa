"""Plugins' servers, laid out as the clients install them."""

import json
import shutil
import sys

from tests.support.keelson import FIXTURES


def plugin(keelson, folder, file, root, manifest=None, **keys):
    """A plugin whose one server is named like the folder after `shop/`, or else the last."""
    id = folder.partition("shop/")[2].partition("/")[0] or folder.rpartition("/")[2]
    entry = {"command": sys.executable, "args": [f"{root}/fault_server.py", id], **keys}
    path = keelson.user_file(f"{folder}/{file}", json.dumps({"mcpServers": {id: entry}} | (manifest or {})))
    shutil.copy(FIXTURES / "fault_server.py", keelson.user_home / folder)
    return path


def install_in_claude(keelson, folder, **settings):
    installs = {"tide@shop": [{"scope": "user", "installPath": str(keelson.user_home / folder)}]}
    keelson.user_file(".claude/plugins/installed_plugins.json", json.dumps({"plugins": installs}))
    keelson.user_file(".claude/settings.json", json.dumps({"enabledPlugins": {"tide@shop": True}} | settings))


def planned(keelson, *args, **options):
    return {server["id"]: server for server in keelson.data("import", *args, **options)["servers"]}


def test_installed_plugins_are_found_and_run_from_their_folders(keelson):
    folder = ".claude/plugins/cache/shop/tide/1.0.0"
    env = {"ZONE": "${user_config.zone}", "STATE": "${CLAUDE_PLUGIN_DATA}"}
    tide = plugin(keelson, folder, ".mcp.json", "${CLAUDE_PLUGIN_ROOT}", env=env)
    options = {"tide@shop": {"options": {"zone": "utc"}}}
    denied = {"deny": ["mcp__plugin_tide_tide__slow"]}
    install_in_claude(keelson, folder, pluginConfigs=options, permissions=denied)
    plugin(keelson, ".gemini/extensions/wave", "gemini-extension.json", "${extensionPath}")
    plugin(keelson, ".codex/plugins/cache/shop/reef/2", ".codex-plugin/plugin.json", ".", cwd=".")
    keelson.user_file(".codex/config.toml", '[plugins."reef@shop"]\nenabled = true\n')
    plugin(keelson, ".copilot/installed-plugins/shop/gull", ".mcp.json", "${PLUGIN_ROOT}")
    keelson.user_file(".copilot/settings.json", '{"enabledPlugins": {"gull@shop": false}}')

    servers, before = planned(keelson, "--yes"), tide.read_text()
    assert [id for id in ("tide", "wave", "reef") if f"mcp__{id}__echo" not in servers[id]["tools"]] == []
    assert servers["gull"]["entry"]["enabled"] is False
    assert servers["tide"]["entry"]["sandbox"] == {"read": [str(tide.parent)]}
    assert servers["tide"]["entry"]["env"].items() >= {"ZONE": "utc", "STATE": "${home}"}.items()

    [claude] = keelson.data("connect", "claude", "--replace")["clients"]
    assert "plugin tide" in claude["kept"][0]["reason"] and tide.read_text() == before
    assert "mcp__keelson__mcp__tide__slow" in (keelson.user_home / ".claude/settings.json").read_text()
    assert keelson.data("disconnect")["missing"] == []

    plugin(
        keelson, updated := folder.replace("1.0.0", "1.1.0"), ".mcp.json", "${CLAUDE_PLUGIN_ROOT}", env=env
    )
    install_in_claude(keelson, updated)
    again = planned(keelson, "--dry-run")["tide"]
    assert again["action"] == "keep" and "has changed since" in again["notes"][0]


def test_a_named_plugin_serves_every_project_and_a_pasted_one_says_what_it_lacks(keelson):
    file = plugin(keelson, "src/tide", ".mcp.json", "${CLAUDE_PLUGIN_ROOT}")
    entry = planned(keelson, file, "--dry-run")["tide"]["entry"]
    assert entry["args"][0] == f"{file.parent}/fault_server.py" and "projects" not in entry
    other = plugin(keelson, "src/wave", "config/servers.json", "${CLAUDE_PLUGIN_ROOT}")
    keelson.user_file("src/wave/.claude-plugin/plugin.json", '{"mcpServers": "./config/servers.json"}')
    assert planned(keelson, other, "--dry-run")["wave"]["entry"]["sandbox"]["read"] == [str(other.parents[1])]
    pasted = planned(keelson, "-", "--dry-run", input=file.read_text())["tide"]
    assert "a plugin's folder" in pasted["problems"][0]
