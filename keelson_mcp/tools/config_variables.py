"""Resolves the `${…}` variables in the config entry of a server, a rib, a workflow or a provider."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import Sandbox
from keelson_mcp.settings.base import SandboxSettings
from keelson_mcp.settings.variables import Variable, fill, variables
from keelson_mcp.vault.vault import Vault


@dataclass(frozen=True)
class ConfigVariables:
    """The values of one entry's variables, for one caller."""

    id: str
    kind: str
    """The word for this entry in error messages, such as "server" or "rib"."""
    private_home: Path
    env: Mapping[str, str] = field(repr=False)
    project: Project | None = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """A secret that was not loaded resolves to the empty string."""

    async def with_secrets(self, vault: Vault, templates: Iterable[str]) -> Self:
        named = {v.name for template in templates for v in variables(template) if v.kind == "secret"}
        return replace(self, secrets={name: await vault.get(name, self.env) for name in sorted(named)})

    async def read(self, vault: Vault, template: str) -> str:
        """Like `text`, but first loads the secrets that the template names."""
        return (await self.with_secrets(vault, [template])).text(template)

    def text(self, template: str) -> str:
        return fill(template, self.of)

    def path(self, template: str) -> Path:
        return Path(self.place(template))

    def place(self, template: str) -> str:
        """A path, as text. `~` is the caller's home, and a relative path starts at the caller's checkout."""
        text = self.text(template)
        if not text:
            raise Refusal("bad_config", f"A path of the {self.kind} {self.id}, {template!r}, is empty.")
        if text.partition("/")[0] == "~":
            text = (self.env.get("HOME") or os.path.expanduser("~")) + text[1:]
        return text if os.path.isabs(text) else os.path.join(self.of(Variable("project")), text)

    def sandbox(self, settings: SandboxSettings) -> Sandbox:
        read, write = self._grants(settings.read), self._grants(settings.write)
        network = tuple(settings.network) if isinstance(settings.network, list) else settings.network
        return Sandbox(read, write, network, settings.unix_sockets)

    def _grants(self, templates: Iterable[str]) -> tuple[Path, ...]:
        paths, project = [self.path(template) for template in templates], self.project
        return (*paths, *(project.git_dirs if project and project.checkout in paths else ()))

    def of(self, variable: Variable) -> str:
        match variable:
            case Variable("home"):
                return str(self.private_home)
            case Variable("secret", name):
                return self.secrets.get(name, "")
            case Variable("project"):
                if self.project is None:
                    message = f"The {self.kind} {self.id} works on a project, and this connection has none."
                    raise Refusal(
                        "no_project", message, "Add ?project=NAME to the URL; see `keelson-mcp project`."
                    )
                return str(self.project.checkout)
        value = self.env.get(variable.name)
        if variable.default is not None:
            return value or variable.default
        if value is None:
            raise Refusal(
                "missing_variable",
                f"The {self.kind} {self.id} needs ${{env:{variable.name}}}, "
                "which the caller's environment lacks.",
                f"Set it where the agent starts, or keep it with `keelson-mcp secret set {variable.name}` "
                f"and write ${{secret:{variable.name}}}.",
            )
        return value
