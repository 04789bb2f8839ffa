"""What a provider is made with. Each kind's module has `make(id, entry, around) -> Provider`."""

from collections.abc import Mapping
from dataclasses import dataclass

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.guardian import Guardian
from keelson_mcp.settings.loader import Settings
from keelson_mcp.store.ledger import Ledger
from keelson_mcp.store.vault import Vault
from keelson_mcp.tools.redaction import Redactor
from keelson_mcp.tools.values import Values


@dataclass(frozen=True)
class Surroundings:
    settings: Settings
    database: apsw.Connection
    vault: Vault
    guardian: Guardian
    redactor: Redactor
    ledger: Ledger

    def values(self, id: str, env: Mapping[str, str], project: Project | None = None) -> Values:
        return Values(id, "provider", self.settings.home.root / "providers" / id, env, project)
