"""The report behind `keelson-mcp status`: the core's own state, and what each feature adds."""

import os
from dataclasses import asdict

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.core import Core
from keelson_mcp.version import VERSION


async def report(core: Core, caller: Caller) -> Json:
    error = core.settings.error
    status = {
        "version": VERSION,
        "pid": os.getpid(),
        "url": core.http.url,
        "url_error": core.http.error,
        "home": str(core.home.root),
        "config": {"path": str(core.home.config), "error": error and str(error)},
        "kernel": asdict(await core.guardian.kernel()),
        "ledger": core.retention.describe(),
        "telemetry": core.telemetry.describe(),
        "project": core.trust.describe(caller.project),
    }
    for feature in core.features:
        status |= feature.status(caller)
    return status
