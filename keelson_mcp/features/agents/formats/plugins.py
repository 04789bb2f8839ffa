"""Finds the clients' plugins, which Gemini calls extensions, and reads the servers that they bring."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dotenv import dotenv_values

from keelson_mcp.contract.json import Json
from keelson_mcp.features.agents.formats.known_agents import Env, client_folder, user_files
from keelson_mcp.features.agents.formats.parsing import at, file_text, read_file, table
from keelson_mcp.settings.base import Client

ROOT_VARIABLES = ("CLAUDE_PLUGIN_ROOT", "COPILOT_PLUGIN_ROOT", "PLUGIN_ROOT", "extensionPath")
DATA_VARIABLES = ("CLAUDE_PLUGIN_DATA", "COPILOT_PLUGIN_DATA", "PLUGIN_DATA")
_EXTENSION = "gemini-extension.json"
_MANIFESTS: dict[str, Client] = {
    ".claude-plugin/plugin.json": "claude",
    ".codex-plugin/plugin.json": "codex",
    ".plugin/plugin.json": "copilot",
    ".github/plugin/plugin.json": "copilot",
    "plugin.json": "copilot",
}


@dataclass(frozen=True)
class Plugin:
    client: Client
    root: Path
    key: str = ""
    """Its `NAME@MARKETPLACE` in the client's settings, if it is installed."""
    enabled: bool = True
    project: Path | None = None
    except_projects: frozenset[str] = frozenset()
    data: Path | None = None
    """The folder where the client has kept its data, if there is any."""
    options: Json = field(default_factory=dict, repr=False)
    """What the user has chosen for its `userConfig`."""

    @cached_property
    def _manifest_file(self) -> Path:
        """Each client prefers its own manifest, and reads the others'. There need not be one."""
        own_first = sorted(_MANIFESTS, key=lambda name: _MANIFESTS[name] != self.client)
        files = [self.root / name for name in ([_EXTENSION] if self.client == "gemini" else own_first)]
        return next(filter(os.path.isfile, files), files[0])

    @cached_property
    def manifest(self) -> Json:
        return _read(self._manifest_file)

    @property
    def name(self) -> str:
        return str(self.manifest.get("name") or self.key.partition("@")[0] or self.root.name)

    def server_name(self, key: str) -> str:
        """What the client calls one of its servers, in permission rules and elsewhere."""
        return f"plugin:{self.name}:{key}" if self.client == "claude" else key

    @property
    def inputs(self) -> dict[str, Json]:
        """The values of `${user_config.KEY}`, in the form of an editor's inputs."""
        defaults = {key: at(each, "default") for key, each in table(self.manifest, "userConfig").items()}
        return {
            key: {"default": str(value).lower() if isinstance(value, bool) else str(value)}
            for key, value in (defaults | self.options).items()
            if value is not None
        }

    @property
    def settings(self) -> dict[str, str | None]:
        """The variables that Gemini sets for an extension. One that is in its keychain has no value here."""
        file = self.root / ".env"
        saved = (
            dotenv_values(stream=io.StringIO(file_text(file)), interpolate=False) if file.is_file() else {}
        )
        declared = {str(at(each, "envVar")): each for each in _items(self.manifest.get("settings"))}
        return {
            name: saved.get(name) for name, each in declared.items() if name in saved or at(each, "sensitive")
        }

    def documents(self) -> Iterator[tuple[Path, Json]]:
        """Yield each file that declares servers, with those under `mcpServers`."""
        declared = _items(self.manifest.get("mcpServers"))
        names = [each for each in declared if isinstance(each, str)]
        names += [] if self.client == "gemini" else [".mcp.json"]
        for file in dict.fromkeys(self.root / name for name in names):
            if file.suffix == ".json" and (document := _read(file)):
                yield file, document if "mcpServers" in document else {"mcpServers": document}
        if inline := {name: entry for each in declared for name, entry in table(each).items()}:
            yield self._manifest_file, self.manifest | {"mcpServers": inline}


def installed(client: Client, env: Env) -> Iterator[Plugin]:
    """The plugins that a client has installed. Raises `Refusal` if its lists cannot be read."""
    folder = client_folder(client, env)
    match client:
        case "claude":
            yield from _of_claude(folder, env)
        case "codex":
            for key, state in table(_read(folder / "config.toml"), "plugins").items():
                name, _, marketplace = key.partition("@")
                if versions := [
                    *filter(Path.is_dir, (folder / "plugins/cache" / marketplace / name).glob("*"))
                ]:
                    newest = max(versions, key=os.path.getmtime)
                    yield Plugin(client, newest, key, at(state, "enabled") is not False)
        case "copilot":
            for root in sorted(filter(Path.is_dir, folder.glob("installed-plugins/*/*"))):
                key = f"{root.name}@{root.parent.name}"
                switch = at(_read(folder / "settings.json"), "enabledPlugins", key)
                yield Plugin(client, root, key, switch is not False)
        case "gemini":
            yield from _of_gemini(folder / "extensions")


def _of_claude(folder: Path, env: Env) -> Iterator[Plugin]:
    plugins = Path(env.get("CLAUDE_CODE_PLUGIN_CACHE_DIR") or folder / "plugins")
    for key, installs in table(_read(plugins / "installed_plugins.json"), "plugins").items():
        data = plugins / "data" / re.sub(r"[^A-Za-z0-9_-]", "-", key)
        for install in _items(installs):
            if not isinstance(root := at(install, "installPath"), str):
                continue
            project = Path(str(path)) if (path := at(install, "projectPath")) else None
            files = [folder / "settings.json", *(_claude_settings(project) if project else ())]
            settings = [_read(file) for file in files]
            known = [] if project else table(_read(user_files("claude", env)[0]), "projects")
            yield Plugin(
                "claude",
                Path(root),
                key,
                bool(_switch(settings, key)),
                project,
                frozenset(
                    p for p in known if _switch([*map(_read, _claude_settings(Path(p)))], key) is False
                ),
                data if any(data.glob("*")) else None,
                table(settings[0], "pluginConfigs", key, "options"),
            )


def _claude_settings(project: Path) -> list[Path]:
    return [project / ".claude/settings.json", project / ".claude/settings.local.json"]


def _switch(settings: list[Json], key: str) -> object:
    """What the last of these settings that mentions the plugin says of it."""
    switches = (at(each, "enabledPlugins", key) for each in reversed(settings))
    return next((switch for switch in switches if switch is not None), None)


def _of_gemini(extensions: Path) -> Iterator[Plugin]:
    for folder in sorted(filter(Path.is_dir, extensions.glob("*"))):
        install = _read(folder / ".gemini-extension-install.json")
        root = Path(str(install.get("source"))) if install.get("type") == "link" else folder
        rules = _items(at(_read(extensions / "extension-enablement.json"), folder.name, "overrides"))
        # A rule is a folder and a `*`. With `!` before it, it turns the extension off there.
        off = {str(rule)[1:].rstrip("/*") or "/" for rule in rules if str(rule).startswith("!")}
        everywhere = any(extensions.is_relative_to(place) for place in off)
        yield Plugin("gemini", root, folder.name, not everywhere, None, frozenset(() if everywhere else off))


def owner_of(file: Path, *, is_config: bool) -> Plugin | None:
    """The plugin that a file belongs to, judging by the file and its folder.

    `is_config` says that a client reads the file anyway, as it does in a plugin's own repository.
    """
    if file.name == _EXTENSION:
        return Plugin("gemini", file.parent)
    for name, client in _MANIFESTS.items():
        if file.match(name):
            return Plugin(client, file.parents[name.count("/")])
    if is_config and file.name != ".mcp.json":
        return None
    above = (
        Plugin(client, folder)
        for folder in file.parents
        for name, client in _MANIFESTS.items()
        if os.path.isfile(folder / name)
    )
    nearest, text = next(above, None), file_text(file)
    if any(f"${{{variable}" in text for variable in ROOT_VARIABLES):
        return nearest or (Plugin("claude", file.parent) if file.name == ".mcp.json" else None)
    return nearest if nearest and file == nearest.root / ".mcp.json" and not is_config else None


def _read(file: Path) -> Json:
    return read_file(file) if os.path.isfile(file) else {}


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
