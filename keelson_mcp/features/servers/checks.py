"""What `keelson-mcp doctor` says of one server. It starts the server to find out."""

import shlex
from collections.abc import AsyncIterator, Iterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.feature import Finding
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.server import Server
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.variables import literal, variables
from keelson_mcp.system.plural import count
from keelson_mcp.vault.vault import Vault


async def examine(core: Core, servers: Servers, server: Server, caller: Caller) -> AsyncIterator[Finding]:
    if server not in servers.of(caller).values():
        yield Finding("note", "This project does not have it.", "Run `keelson-mcp doctor` in one that does.")
        return
    if not server.entry.enabled:
        yield Finding("note", "It is disabled.")
        return
    home = core.home
    findings = await _missing(core.vault, server, caller) or await _try_out(server, caller, home)
    for finding in [*findings, *_credentials(server, caller, home)]:
        yield finding


async def _missing(vault: Vault, server: Server, caller: Caller) -> list[Finding]:
    """Every secret and variable that is lacking. A start would stop at the first."""
    values = server.values(caller)
    missing = []
    for variable in dict.fromkeys(v for text in server.entry.templates() for v in variables(text)):
        try:
            if variable.kind == "secret":
                await vault.get(variable.name, caller.env)
            else:
                values.of(variable)
        except Refusal as refusal:
            missing.append(Finding.of(refusal))
    return list(dict.fromkeys(missing))


async def _try_out(server: Server, caller: Caller, home: Home) -> list[Finding]:
    from keelson_mcp.features.servers.proposals import containers

    container = containers.describe(server.entry, server.key, caller, home)
    logs = f"`keelson-mcp logs {server.id}` has its log."
    try:
        offer, process = await server.probe(caller)
        is_confined = not server.entry.url and process["enforcement"]["confined"]
        how = "remote" if server.entry.url else "confined" if is_confined else "not confined"
        if container and container["confined"]:
            how = "confined by its container"
            how += "".join(f", which can read {path}" for path in container["credentials"])
        elif container:
            how += f": {'; '.join(container['openings'])}"
        outcome = Finding("ok", f"{count(len(offer.tools), 'tool')}, {how}.")
    except Refusal as refusal:
        outcome = Finding.of(refusal, logs)
    except RpcError as error:
        outcome = Finding("problem", f"It did not list its tools: {error.message[:500]}", logs)
    described = server.describe(caller)
    untold = [denial for denial in described["denied"] if denial["what"] not in outcome.message]
    return [outcome, *_held_back(server.id, described | {"denied": untold})]


def _credentials(server: Server, caller: Caller, home: Home) -> list[Finding]:
    from keelson_mcp.features.servers.proposals.credential_paths import ungranted
    from keelson_mcp.features.servers.proposals.entry_builder import EntryBuilder

    pointers = ungranted(EntryBuilder.for_caller(server.entry, server.key, caller, home))
    return [Finding("problem", pointer.warning, pointer.remedy(server.id)) for pointer in pointers]


def _held_back(id: str, described: Json) -> Iterator[Finding]:
    for denial in described["denied"]:
        message = f"Its sandbox denied {denial['what']}. {denial['warning']}".strip()
        if denial["grant"]:
            fix = f"If it should have that, run this. If not, add --decline.\n{denial['grant']}"
        else:
            decline = shlex.join(["keelson-mcp", "grant", id, "--decline", "--read", literal(denial["path"])])
            fix = f"No grant allows that. Set `sandbox = false`, or leave it denied with:\n{decline}"
        yield Finding("problem", message, fix)
    if names := described["earlier_data"]:
        message = f"Its HOME is still its private home, as that holds its data: {', '.join(names[:5])}."
        fix = (
            'To give it yours, move that data there and set `sandbox.home = "user"`. Or set it to "private".'
        )
        yield Finding("note", message, fix)
    if changed := described["changed"]:
        fix = f"Read `keelson-mcp update {id} --diff`, then run `keelson-mcp update {id} --accept`."
        yield Finding("note", f"These tools changed: {', '.join(changed)}.", fix)
    if withheld := described["withheld"]:
        message = f"It is pinned, and these tools changed, so they are withheld: {', '.join(withheld)}."
        fix = f"Read `keelson-mcp update {id} --diff`, then run `keelson-mcp update {id} --accept`."
        yield Finding("problem", message, fix)
