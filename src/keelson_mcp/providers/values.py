"""The values of the variables in a provider's entry, for one caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.providers.surroundings import Surroundings
from keelson_mcp.settings.variables import Variable, fill, variables


@dataclass(frozen=True)
class Values:
    id: str
    around: Surroundings
    env: Mapping[str, str] = field(repr=False)
    project: Project | None = None

    @property
    def folder(self) -> Path:
        return self.around.settings.home.root / "providers" / self.id

    async def text(self, template: str) -> str:
        found = {variable: await self._of(variable) for variable in variables(template)}
        return fill(template, found.__getitem__)

    async def _of(self, variable: Variable) -> str:
        match variable:
            case Variable("secret", name):
                return await self.around.vault.get(name, self.env)
            case Variable("home"):
                return str(self.folder)
            case Variable("project"):
                if self.project is None:
                    message = f"The provider {self.id} needs a project, and this caller has none."
                    raise Refusal("no_project", message)
                return str(self.project.checkout)
        name = variable.name
        if variable.default is not None:
            return self.env.get(name) or variable.default
        if name not in self.env:
            raise Refusal(
                "missing_variable",
                f"The provider {self.id} needs ${{env:{name}}}, which the caller's environment lacks.",
                f"Set it, or run `keelson-mcp secret set {name}` and write ${{secret:{name}}}.",
            )
        return self.env[name]
