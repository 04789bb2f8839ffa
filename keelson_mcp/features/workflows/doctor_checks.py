"""The workflow check of `keelson-mcp doctor`."""

import shlex
from collections.abc import AsyncIterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.feature import Finding
from keelson_mcp.features.workflows.service import WorkflowService


async def check_workflows(service: WorkflowService, caller: Caller) -> AsyncIterator[Finding]:
    """Report the first error of each broken workflow, including errors in the commands that it names."""
    for entry in service.catalog.entries(caller.project):
        if entry.scope == "bundled":
            continue
        if errors := entry.errors or service.catalog.check(entry.text, entry.path, caller.project).errors:
            first = errors[0]
            fix = f"{first.fix} `keelson-mcp workflow validate {shlex.quote(entry.path)}` shows every error."
            yield Finding("problem", f"{first.file}:{first.line}: {first.message}", fix.strip())
