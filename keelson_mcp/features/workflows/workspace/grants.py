"""The extra access and environment that the operator's config grants to a workflow."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import SandboxSettings
from keelson_mcp.settings.config import WorkflowSettings


@dataclass(frozen=True)
class Grants:
    env: Mapping[str, str]
    sandbox: SandboxSettings | None
    scope: str = ""
    """Runs share package caches only within one scope, since a cache holds code that the next run trusts."""

    def templates(self) -> list[str]:
        return [*self.env.values(), *(self.sandbox.read + self.sandbox.write if self.sandbox else ())]


def digest(workflow: Workflow) -> str:
    """Hash the workflow with its commands and named scripts, ignoring comments and layout."""
    meaning = workflow.model_dump(mode="json", by_alias=True, exclude_defaults=True), dict(workflow.files)
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()


def grants_for(settings: WorkflowSettings, workflow: Workflow | None, project: Project | None) -> Grants:
    """`workflow` is None for a lease. Named grants need a matching hash, as agents can use any name."""
    named = settings.named.get(workflow.name) if workflow else None
    if not (workflow and named and _applies(named.projects, project)):
        return Grants(settings.env, settings.sandbox)
    if named.sha256 != (found := digest(workflow)):
        cause = "has changed since" if named.sha256 else "has not been pinned to what"
        raise Refusal(
            "workflow_not_pinned",
            f"The workflow {workflow.name} {cause} [workflows.named.{workflow.name}] "
            f"{'was written' if named.sha256 else 'grants it'}.",
            f'The user can read the workflow, then set sha256 = "{found}" in that table of config.toml.',
        )
    sandbox = (
        _merged(settings.sandbox, named.sandbox) if "sandbox" in named.model_fields_set else settings.sandbox
    )
    return Grants({**settings.env, **named.env}, sandbox, workflow.name)


def _applies(folders: list[str] | None, project: Project | None) -> bool:
    if folders is None:
        return True
    return project is not None and any(
        find_project(Path(os.path.expanduser(f))).id == project.id for f in folders
    )


def _merged(common: SandboxSettings | None, own: SandboxSettings | None) -> SandboxSettings | None:
    if common is None or own is None:
        return own
    switches = {key: getattr(own, key) for key in own.model_fields_set}
    return common.model_copy(
        update=switches | {"read": common.read + own.read, "write": common.write + own.write}
    )
