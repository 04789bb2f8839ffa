"""The checks of `keelson-mcp doctor` for installed ribs."""

from collections.abc import AsyncIterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.core import Core
from keelson_mcp.feature import Finding
from keelson_mcp.features.ribs.installed_set import Ribs
from keelson_mcp.system.plural import count
from keelson_mcp.tools.rib_auth import probe_auth


async def check_rib(core: Core, ribs: Ribs, id: str, caller: Caller) -> AsyncIterator[Finding]:
    """Start the rib, and try its credentials if it has an `auth` hook."""
    if error := ribs.broken.get(id):
        fix = "Until then, it has no tools, and the calls that its policies cover are denied."
        yield Finding("problem", str(error), fix)
        return
    if (rib := ribs.active.get(id)) is None:
        yield Finding("note", "It is disabled, as KEELSON_RIBS does not name it.")
        return
    await rib.start(caller)
    status = rib.describe(caller)
    confined = all(process["enforcement"]["confined"] for process in status["processes"])
    yield Finding("ok", f"{count(status['tools'], 'tool')}, {'' if confined else 'not '}confined.")
    if "auth" in rib.manifest.hooks:
        auth = await probe_auth(rib.source, core.executor, caller.env)
        if auth.ok:
            yield Finding("ok", f"Its credentials work. {auth.detail}".strip())
        else:
            fix = f"Set what it needs with `keelson-mcp secret set rib_{id}_NAME`."
            yield Finding("problem", f"Its credentials do not work. {auth.detail}".strip(), fix)
