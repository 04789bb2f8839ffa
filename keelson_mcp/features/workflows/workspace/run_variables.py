"""Finds the values of `$WORKFLOW_ID`, `$BASE_BRANCH` and `$DOCS_DIR` for a run."""

from collections.abc import Mapping
from typing import Any

from keelson_mcp.features.workflows.format.conversion import as_text
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.workspace.work_area import WorkArea

_GIT_SECONDS = 60
_DETECT_BASE_BRANCH = """\
for remote in origin $(git remote); do
    ref=$(git symbolic-ref --quiet "refs/remotes/$remote/HEAD") || continue
    if git show-ref --quiet --verify "$ref"; then echo "${ref#"refs/remotes/$remote/"}"; exit; fi
done
for ref in refs/remotes/origin/{main,master} refs/heads/{main,master}; do
    if git show-ref --quiet --verify "$ref"; then echo "${ref##*/}"; exit; fi
done
"""


async def find(run_id: str, workflow: Workflow, inputs: Mapping[str, Any], area: WorkArea) -> dict[str, str]:
    """An input of the same name comes first, then the operator's `env`. A base branch may be absent."""

    async def chosen(name: str) -> str | None:
        return as_text(inputs.get(name) or "") or (await area.shell.plan()).env.get(name)

    found = {"WORKFLOW_ID": run_id}
    if workflow.mentions("DOCS_DIR"):
        found["DOCS_DIR"] = await chosen("DOCS_DIR") or "docs/"
    if workflow.mentions("BASE_BRANCH") and (branch := await chosen("BASE_BRANCH") or await _detect(area)):
        found["BASE_BRANCH"] = branch
    return found


async def _detect(area: WorkArea) -> str:
    """Git runs in the sandbox, as a node may have written the repository's config."""
    done = await area.shell.run(("bash", "-c", _DETECT_BASE_BRANCH), area.place.cwd, _GIT_SECONDS)
    return done.stdout.decode(errors="replace").strip()
