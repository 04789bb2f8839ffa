"""Runs a rib in the test's own process: a real host in a scratch home, with no install and no sandbox."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call
from keelson_mcp.host import Host
from keelson_mcp.tools.rib_services import RibHostLink


@dataclass(frozen=True)
class Trial:
    host: Host
    rib: Rib
    project: Path

    @property
    def data(self) -> Path:
        """The rib's data folder."""
        return RibHostLink(self.rib.id, self.host.core.services).data

    async def call(self, tool: str, /, **arguments: object) -> Any:
        """Call one of the rib's tools by its own name. Returns its value as JSON, or raises `Refusal`."""
        name = self.host.core.registry.ribs()[self.rib.id].names.get(tool, tool)
        result = await self.host.call(name, arguments, cwd=self.project)
        return result["structuredContent"] if "structuredContent" in result else text_of(result)

    async def snapshot(self, key: str) -> Any:
        """The data of a key's latest frame, composed afresh if it has a composer."""
        link = RibHostLink(self.rib.id, self.host.core.services)
        call = Call(key, {}, self.host.caller(self.project))
        if f"compose {key}" in self.rib.hooks:
            await link.request("recompose", call, {"key": key})
        return await link.request("snapshot", call, {"key": key})


@contextlib.asynccontextmanager
async def trial(
    rib: Rib, *, secrets: Mapping[str, str] | None = None, project: Path | None = None, config: str = ""
) -> AsyncIterator[Trial]:
    """`secrets` uses the names that `ctx.secret` takes. `config` is appended to `config.toml`."""
    with tempfile.TemporaryDirectory() as scratch:
        home, empty = Path(scratch, "home"), Path(scratch, "project")
        home.mkdir()
        empty.mkdir()
        (home / "config.toml").write_text(f'vault.backend = "file"\n{config}', encoding="utf-8")
        async with Host(home, ribs=[rib]) as host:
            for name, value in (secrets or {}).items():
                await host.core.vault.set(f"rib_{rib.id}_{name}", value, {})
            yield Trial(host, rib, project or empty)
