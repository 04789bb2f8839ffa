"""Translates the clients' variables, such as `${VAR}`, `${input:key}` and `{env:VAR}`, into our config's."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.features.agents.formats.known_agents import Env, user_home
from keelson_mcp.features.agents.formats.plugins import DATA_VARIABLES, ROOT_VARIABLES, Plugin
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.variables import literal

_BRACED = r"\$\{(?P<braced>[^{}]*)\}"
_OPENCODE = r"\{(?P<opencode>(?:env|file):[^{}]+)\}"
_SYNTAX = {
    "claude-desktop": None,
    "codex": None,
    "opencode": _OPENCODE,
    "gemini": _BRACED + r"|\$(?P<bare>[A-Za-z_]\w*)",
    "copilot": _BRACED + r"|\$(?P<bare>[A-Z_][A-Z0-9_]*)\b",
    "": _BRACED + "|" + _OPENCODE + r"|(?:^|(?<=^Bearer ))\$(?P<bare>[A-Z_][A-Z0-9_]*)$",
}
_ENV = re.compile(r"(?:env:)?([A-Za-z_]\w*)(:-.*)?", re.ASCII | re.DOTALL)
_WORKSPACE = frozenset(
    {"workspaceFolder", "workspaceRoot", "workspacePath", "cwd", "PWD", "CLAUDE_PROJECT_DIR"}
)


@dataclass
class VariableTranslator:
    """Translates the values of one entry, and gathers what the user must still supply."""

    dialect: str
    project: Path | None
    inputs: dict[str, Json]
    env: Env
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    asked: dict[str, Path | None] = field(default_factory=dict)
    """Each secret that the user must set, and the file that holds it, if one does."""
    plugin: Plugin | None = None

    def template(self, text: str, own: frozenset[str] = frozenset()) -> str:
        """Translate the client's variables and escape the rest, so that a file cannot name our secrets.

        `own` are variables that the server receives and expands itself, as `mcp-remote` does.
        """
        syntax = _SYNTAX.get(self.dialect, _BRACED)
        parts, end = [], 0
        for match in re.finditer(syntax, text) if syntax else ():
            name = match[match.lastgroup or 0]
            if (name not in own or name in self.env) and (value := self._value(name)) is not None:
                parts += [literal(text[end : match.start()]), value]
                end = match.end()
        return "".join(parts) + literal(text[end:])

    def optional(self, name: str) -> str:
        """Translate a variable that Codex passes on only if set. If it is set now, assume it is required."""
        return f"${{env:{name}}}" if name in self.env else f"${{env:{name}:-}}"

    def _value(self, name: str) -> str | None:
        kind, _, rest = name.partition(":")
        if name in ("/", "pathSeparator"):
            return "/"
        if name == "workspaceFolderBasename" and self.project:
            return literal(self.project.name)
        if self.plugin and kind in ROOT_VARIABLES:
            return literal(str(self.plugin.root))
        if self.plugin and kind in DATA_VARIABLES:
            return literal(str(self.plugin.data)) if self.plugin.data else "${home}"
        if self.plugin and name.startswith("user_config."):
            return self._input(name.removeprefix("user_config."))
        if name in ROOT_VARIABLES and name not in self.env:
            self.problems.append(f"${{{name}}} is a plugin's folder. Import the file that is in that folder.")
            return None
        if kind == "input":
            return self._input(rest)
        if kind == "file" and rest:
            folder = user_home(self.env) if rest.startswith("~/") else self.project or Path()
            return self._ask(Path(rest).name, folder / rest.removeprefix("~/"))
        if kind in ("command", "config", "workspaceFolderBasename") or (kind == "workspaceFolder" and rest):
            self.problems.append(f"Only the editor knows ${{{name}}}. Write its value in the entry.")
            return None
        if (variable := _ENV.fullmatch(name)) is None:
            return None
        if variable[1] in ("userHome", "HOME"):
            return literal(str(user_home(self.env)))
        if variable[1] in _WORKSPACE:
            is_top = self.project is None or find_project(self.project).checkout == self.project
            return "${project}" if is_top else literal(str(self.project))
        return f"${{env:{variable[0].removeprefix('env:')}}}"

    def _input(self, id: str) -> str:
        declared = self.inputs.get(id, {})
        default = declared.get("default")
        if default and isinstance(default, str) and not declared.get("password"):
            return replace(self, inputs={}).template(default)
        return self._ask(id, None)

    def _ask(self, name: str, file: Path | None) -> str:
        name = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:100] or "input"
        self.asked[name] = file
        return f"${{secret:{name}}}"
