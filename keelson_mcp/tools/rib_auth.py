"""Asks a rib whether its credentials work."""

from collections.abc import Mapping

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import AuthStatus
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.block_provenance import value_of
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.rib_source import RibSource

MAX_DETAIL_LENGTH = 500


async def probe_auth(rib: RibSource, executor: Executor, env: Mapping[str, str]) -> AuthStatus:
    """Run the rib's `auth` hook. The vault uses `env` to find the keyring."""
    tool = rib.hook("auth")
    call = Call(tool.spec.name, {}, Caller("host", "auth", None, env))
    try:
        match value_of(await executor.call(call, tool)):
            case {"ok": bool(ok), "detail": str(detail)}:
                pass
            case _:
                ok, detail = False, "Its probe returned something other than an AuthStatus."
    except (Refusal, RpcError) as error:
        ok, detail = False, str(error)
    return AuthStatus(ok, detail[:MAX_DETAIL_LENGTH])
