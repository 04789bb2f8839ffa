"""The operator's commands for HTTP clients: the token, viewer logins, and registered projects."""

from typing import Annotated

from pydantic import Field

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.features.admin.login_tickets import LoginTickets
from keelson_mcp.projects.names import Registered


def declare(rib: Rib, core: Core, tickets: LoginTickets) -> None:
    @rib.tool(operator_only=True, unrecorded=["ticket"])
    async def viewer_open(ctx: RibContext, ticket: Annotated[str, Field(min_length=32)]) -> str:
        """Accept a login ticket, and return the URL. The CLI makes the ticket, so no result holds it."""
        if core.http.url is None:
            remedy = core.http.error or f"Set `enabled = true` under [http] in {core.home.config}."
            raise Refusal("no_http", "The viewer needs the host's HTTP port.", remedy)
        tickets.admit(ticket, ctx.caller)
        return core.http.url

    @rib.tool(operator_only=True, read_only=True)
    async def token_show(ctx: RibContext) -> str:
        """Show the token. Read-only commands are not recorded, so the ledger never holds it."""
        return core.token.value

    @rib.tool(operator_only=True)
    async def token_rotate(ctx: RibContext) -> None:
        """Replace the token, and end the sessions that used the old one."""
        core.token.rotate()

    @rib.tool(operator_only=True)
    async def project_add(ctx: RibContext, path: str, name: str | None = None) -> Registered:
        """Let HTTP and WebSocket clients work in a project."""
        return core.project_names.add(path, name)

    @rib.tool(operator_only=True, read_only=True)
    async def project_list(ctx: RibContext) -> dict[str, list[Registered]]:
        """List the registered projects."""
        return {"projects": core.project_names.all()}

    @rib.tool(operator_only=True)
    async def project_remove(ctx: RibContext, name: str) -> Registered:
        """Forget a project, and end the sessions in it. Its files stay."""
        return core.project_names.remove(name)
