"""`disconnect` for a home whose config is too broken to start a host. It locks the home as a host does."""

from collections.abc import Sequence
from contextlib import closing

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.database.connection import open_database
from keelson_mcp.features.agents.connect import changes, journal
from keelson_mcp.features.agents.formats.known_agents import Env
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.settings.base import Agent
from keelson_mcp.settings.home import Home
from keelson_mcp.tools.executor import new_trace
from keelson_mcp.vault.files import FileStore
from keelson_mcp.vault.vault import Vault


async def disconnect(home: Home, clients: Sequence[Agent], env: Env) -> Json:
    with home.locked(), closing(open_database(home)) as database, closing(Ledger(database, home)) as ledger:
        payload = encode({"clients": clients})
        ledger.event(
            "clients.disconnect", actor="operator:cli", project=None, trace=new_trace(), payload=payload
        )
        # The config cannot tell us the vault's backend, so use the one that has the replaced entries.
        kept = {step.secret for step in journal.load(home).steps if step.secret and step.client in clients}
        in_file = bool(kept and kept.intersection(FileStore(home).names()))
        vault = Vault(home, lambda: "file" if in_file else "keyring")
        return await changes.disconnect(home, vault, clients, env)
