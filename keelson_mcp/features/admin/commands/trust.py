"""The commands behind `keelson-mcp trust`."""

from pathlib import Path

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.projects.detect import find_project
from keelson_mcp.projects.trust import Trust, config_path
from keelson_mcp.settings.loader import Settings


def _project(path: str) -> Project:
    if not Path(path).is_dir():
        raise Refusal("unknown_project", f"{path} is not a folder.", "Name the project's folder.")
    return find_project(Path(path))


def declare(rib: Rib, trust: Trust, settings: Settings) -> None:
    @rib.tool(operator_only=True, read_only=True)
    async def trust_review(ctx: RibContext, path: str) -> Json:
        """Show the config that trusting a project would apply."""
        project = _project(path)
        text, digest, config = trust.read(project)
        ours = {id.replace("-", "_") for id in settings.config.servers}
        if clashes := [id for id in config.servers if id.replace("-", "_") in ours]:
            message = f"{config_path(project)} defines {', '.join(clashes)}, as your own config does."
            raise Refusal("duplicate_id", message, "Rename one of the two.")
        return {
            "path": str(project.checkout),
            "config": text,
            "sha256": digest,
            "servers": list(config.servers),
        }

    @rib.tool(operator_only=True)
    async def trust_project(ctx: RibContext, path: str, sha256: str) -> None:
        """Trust a project, with exactly the config that was reviewed."""
        project = _project(path)
        text, digest, _ = trust.read(project)
        if digest != sha256:
            message = f"{config_path(project)} changed while you were reading it."
            raise Refusal("config_changed", message, "Run `keelson-mcp trust` again.")
        trust.grant(project, text)

    @rib.tool(operator_only=True)
    async def distrust_project(ctx: RibContext, path: str) -> None:
        """Stop trusting a project. Its servers stop, and keep their data."""
        trust.revoke(_project(path))
