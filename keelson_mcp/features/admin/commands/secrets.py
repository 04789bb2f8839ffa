"""The commands behind `keelson-mcp secret`. None of them returns a secret's value."""

from dataclasses import dataclass

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.vault.vault import Backend, Vault


@dataclass(frozen=True, slots=True)
class Secret:
    name: str
    backend: Backend


@dataclass(frozen=True, slots=True)
class Secrets:
    names: list[str]
    backend: Backend


def declare(rib: Rib, vault: Vault) -> None:
    @rib.tool(operator_only=True, unrecorded=["value"])
    async def secret_set(ctx: RibContext, name: str, value: str) -> Secret:
        """Store a secret, replacing any of that name."""
        await vault.set(name, value, ctx.caller.env)
        return Secret(name, vault.backend)

    @rib.tool(operator_only=True, read_only=True)
    async def secret_list(ctx: RibContext) -> Secrets:
        """List the secrets' names."""
        return Secrets(vault.names(), vault.backend)

    @rib.tool(operator_only=True)
    async def secret_remove(ctx: RibContext, name: str) -> Secret:
        """Delete a secret."""
        await vault.remove(name, ctx.caller.env)
        return Secret(name, vault.backend)
