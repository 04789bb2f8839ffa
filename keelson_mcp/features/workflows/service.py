"""The workflow service, shared by tools, commands, pages and ribs. It loads the engine on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.rib import Options
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.workflows.catalog import WorkflowCatalog, WorkflowEntry
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.runs import Runs
    from keelson_mcp.features.workflows.engine.views import Event

COMMAND: Options = {**OPERATOR, "timeout": MAX_SECONDS}
"""An operator command may wait for a run, which can take days."""


class WorkflowService:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.catalog = WorkflowCatalog(core.home, core.trust, self._rib_workflows)
        self.engine = Lazy(self._load_engine)
        self.listeners: list[Callable[[Event], None]] = []
        """They are subscribed to the engine when it loads."""

    def _rib_workflows(self) -> dict[str, dict[str, str]]:
        return {id: rib.manifest.workflows for id, rib in self.core.registry.ribs().items()}

    def _load_engine(self) -> "Runs":
        from keelson_mcp.features.workflows.engine.runs import Runs

        return Runs(self.core, self.catalog, self.listeners)

    @property
    def runs(self) -> "Runs":
        return self.engine()

    def entries(self, caller: Caller) -> list[WorkflowEntry]:
        return [entry for entry in self.catalog.entries(caller.project) if self.shows(entry, caller)]

    def find(self, name: str, caller: Caller) -> WorkflowEntry:
        return self.catalog.find(name, caller.project, lambda entry: self.shows(entry, caller))

    def shows(self, entry: WorkflowEntry, caller: Caller) -> bool:
        """A rib's workflows are in the profiles that the rib is in."""
        rib = entry.path.removeprefix("rib:").partition("/")[0]
        return entry.scope != "rib" or self.core.registry.profiles.includes(caller.profile, rib)

    def listing(self, caller: Caller) -> Json:
        """The workflows that can be run, and why any others cannot."""
        entries, ignored = self.entries(caller), self.catalog.ignored(caller.project)
        workflows = [
            {"name": entry.name, "scope": entry.scope, "description": entry.workflow.description}
            | ({"inputs": entry.workflow.input_schema()} if entry.workflow.inputs else {})
            for entry in entries
            if entry.workflow
        ]
        problems = [_first(entry.errors) for entry in entries if entry.errors]
        return {"workflows": workflows, "problems": [str(ignored), *problems] if ignored else problems}

    async def validation(self, text: str, origin: str, caller: Caller, provider: str | None = None) -> Json:
        """The warnings include what a run by this caller would lack."""
        from keelson_mcp.features.workflows import requirements
        from keelson_mcp.features.workflows.format.loader import locate

        loaded = self.catalog.check(text, origin, caller.project)
        warnings = loaded.warnings
        if loaded.workflow:
            missing = await requirements.missing(self.core, loaded.workflow, caller, provider)
            warnings += locate(missing, text, origin)
        return {
            "valid": not loaded.errors,
            "name": loaded.name,
            "nodes": len(loaded.workflow.nodes) if loaded.workflow else None,
            "errors": [*map(str, loaded.errors)],
            "warnings": [*map(str, warnings)],
        }


def _first(errors: tuple[object, ...]) -> str:
    return f"{errors[0]} (And {len(errors) - 1} more.)" if errors[1:] else str(errors[0])
