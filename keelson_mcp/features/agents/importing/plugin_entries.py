"""Adds to a plugin's entry what its client gives it unasked: variables, a folder, and access to its files."""

from keelson_mcp.contract.json import Json
from keelson_mcp.features.agents.formats.plugins import Plugin
from keelson_mcp.features.agents.formats.variables import VariableTranslator
from keelson_mcp.features.servers.proposals.container_args import is_engine
from keelson_mcp.settings.variables import literal

_CLAUDE_VARIABLES = ("CLAUDE_PLUGIN_ROOT", "CLAUDE_PLUGIN_DATA")


def complete(entry: Json, plugin: Plugin, translator: VariableTranslator) -> Json:
    translator.notes.append(f"It comes from the plugin {plugin.name}.")
    if "command" not in entry:
        return entry
    entry, root = dict(entry), literal(str(plugin.root))
    env = {
        name: translator.template(f"${{input:{name}}}") if value is None else literal(value)
        for name, value in plugin.settings.items()
    }
    if plugin.client == "codex" and not entry.get("cwd", "/").startswith(("/", "~", "$")):
        entry["cwd"] = f"{root}/{entry['cwd']}"
    if _mentions(entry, root) and not is_engine(entry["command"]):
        translator.notes.append(
            f"May read {plugin.root}: its plugin. If an update moves that, `remove` it and import again."
        )
        entry["sandbox"] = {"read": [root]}
        if plugin.client == "claude":
            env |= {name: translator.template(f"${{{name}}}") for name in _CLAUDE_VARIABLES}
    if env:
        entry["env"] = env | entry.get("env", {})
    if plugin.data and _mentions(entry, data := literal(str(plugin.data))):
        translator.notes.append(f"May read {plugin.data}, but not write it: it is in an agent's config.")
        entry["sandbox"] = {"read": [*entry.get("sandbox", {}).get("read", []), data]}
    return entry


def _mentions(entry: Json, path: str) -> bool:
    values = [entry["command"], entry.get("cwd", ""), *entry.get("args", []), *entry.get("env", {}).values()]
    return any(path in value for value in values)
