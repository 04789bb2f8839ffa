"""What `keelson-mcp doctor` says of one installed rib."""

from collections.abc import AsyncIterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.feature import Finding
from keelson_mcp.features.ribs.installed_set import Ribs
from keelson_mcp.system.plural import count
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.rib_auth import probe_auth


async def examine(ribs: Ribs, executor: Executor, described: Json, caller: Caller) -> AsyncIterator[Finding]:
    if (rib := ribs.active.get(described["id"])) is None:
        if error := described["error"]:
            yield Finding("problem", error, "Until then, it has no tools, and what it judges is denied.")
        else:
            yield Finding("note", "It is disabled, as KEELSON_RIBS does not name it.")
        return
    await rib.start(caller)
    confined = all(process["enforcement"]["confined"] for process in rib.describe(caller)["processes"])
    yield Finding("ok", f"{count(described['tools'], 'tool')}, {'' if confined else 'not '}confined.")
    if "auth" in rib.manifest.hooks:
        auth = await probe_auth(rib.source, executor, caller.env)
        if auth.ok:
            yield Finding("ok", f"Its credentials work. {auth.detail}".strip())
        else:
            fix = f"Set what it needs with `keelson-mcp secret set rib_{rib.id}_NAME`."
            yield Finding("problem", f"Its credentials do not work. {auth.detail}".strip(), fix)
