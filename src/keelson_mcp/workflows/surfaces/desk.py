"""What every surface works with. The engine is behind a function, so that it loads only when it is used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.rib import Options
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.registry import Registry
from keelson_mcp.workflows.catalog import Catalog

if TYPE_CHECKING:
    from keelson_mcp.workflows.engine.runs import Runs
    from keelson_mcp.workflows.engine.views import Event
    from keelson_mcp.workflows.site import Leases

ACT: Options = {"operator_only": True, "timeout": MAX_SECONDS, "max_output": MAX_MESSAGE_BYTES}


@dataclass
class Desk:
    catalog: Catalog
    registry: Registry
    executor: Executor
    engine: Callable[[], "Runs"]
    viewer_url: Callable[[], str | None]
    listeners: list[Callable[["Event"], None]] = field(default_factory=list)
    """Whoever loads the engine subscribes these to it."""

    @property
    def runs(self) -> "Runs":
        return self.engine()

    @property
    def leases(self) -> "Leases":
        return self.runs.leases

    def listing(self, project: Project | None) -> Json:
        """The workflows that can be run, and why any others cannot."""
        entries, ignored = self.catalog.entries(project), self.catalog.ignored(project)
        workflows = [
            {"name": entry.name, "scope": entry.scope, "description": entry.workflow.description}
            | ({"inputs": entry.workflow.input_schema()} if entry.workflow.inputs else {})
            for entry in entries
            if entry.workflow
        ]
        problems = [_first(entry.errors) for entry in entries if entry.errors]
        return {"workflows": workflows, "problems": [str(ignored), *problems] if ignored else problems}

    def validation(self, text: str, origin: str, project: Project | None) -> Json:
        loaded = self.catalog.check(text, origin, project)
        return {
            "valid": not loaded.errors,
            "name": loaded.name,
            "nodes": len(loaded.workflow.nodes) if loaded.workflow else None,
            "errors": [*map(str, loaded.errors)],
            "warnings": [*map(str, loaded.warnings)],
        }


def _first(errors: tuple[object, ...]) -> str:
    return f"{errors[0]} (And {len(errors) - 1} more.)" if errors[1:] else str(errors[0])
