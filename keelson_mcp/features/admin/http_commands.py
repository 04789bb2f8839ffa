"""The operator's commands for HTTP clients: the token, and the projects that they may name."""

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.projects.names import ProjectNames, Registered
from keelson_mcp.vault.token import Token


def declare(rib: Rib, token: Token, projects: ProjectNames) -> None:
    @rib.tool(operator_only=True, read_only=True)
    async def token_show(ctx: RibContext) -> str:
        """Show the token. An act that only reads is not recorded, so the ledger never holds it."""
        return token.value

    @rib.tool(operator_only=True)
    async def token_rotate(ctx: RibContext) -> None:
        """Replace the token, and end all that the old one opened."""
        token.rotate()

    @rib.tool(operator_only=True)
    async def project_add(ctx: RibContext, path: str, name: str | None = None) -> Registered:
        """Let HTTP and WebSocket clients work in a project."""
        return projects.add(path, name)

    @rib.tool(operator_only=True, read_only=True)
    async def project_list(ctx: RibContext) -> dict[str, list[Registered]]:
        """List the registered projects."""
        return {"projects": projects.all()}

    @rib.tool(operator_only=True)
    async def project_remove(ctx: RibContext, name: str) -> Registered:
        """Forget a project, and end the sessions in it. Its files stay."""
        return projects.remove(name)
