"""The check of one server for `keelson-mcp doctor`. It starts the server."""

import shlex
from collections.abc import AsyncIterator, Iterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.feature import Finding
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.proposals import containers
from keelson_mcp.features.servers.proposals.credential_paths import ungranted
from keelson_mcp.features.servers.proposals.entry_builder import EntryBuilder
from keelson_mcp.features.servers.server import Server
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.variables import literal, variables
from keelson_mcp.system.plural import count
from keelson_mcp.vault.vault import Vault


async def check_server(
    core: Core, servers: Servers, server: Server, caller: Caller
) -> AsyncIterator[Finding]:
    if server not in servers.of(caller).values():
        yield Finding("note", "This project does not have it.", "Run `keelson-mcp doctor` in one that does.")
        return
    if not server.entry.enabled:
        yield Finding("note", "It is disabled.")
        return
    findings = await _missing_values(core.vault, server, caller) or await _start(server, caller, core.home)
    for finding in findings:
        yield finding
    for path in ungranted(EntryBuilder.for_caller(server.entry, server.key, caller, core.home)):
        yield Finding("problem", path.warning, path.remedy(server.id))


async def _missing_values(vault: Vault, server: Server, caller: Caller) -> list[Finding]:
    """Report every missing secret and variable. Starting the server would report only the first."""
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


async def _start(server: Server, caller: Caller, home: Home) -> list[Finding]:
    container = containers.describe(server.entry, server.key, caller, home)
    logs = f"`keelson-mcp logs {server.id}` has its log."
    try:
        listing, process = await server.probe(caller)
        outcome = Finding("ok", f"{count(len(listing.tools), 'tool')}, {_confinement(process, container)}.")
    except Refusal as refusal:
        outcome = Finding.of(refusal, logs)
    except RpcError as error:
        outcome = Finding("problem", f"It did not list its tools: {error.message[:500]}", logs)
    described = server.describe(caller)
    unmentioned = [denial for denial in described["denied"] if denial["what"] not in outcome.message]
    return [outcome, *_awaiting_operator(server.id, described | {"denied": unmentioned})]


def _confinement(process: Json, container: Json | None) -> str:
    if container and container["confined"]:
        return ", which can read ".join(["confined by its container", *container["credentials"]])
    how = (
        "remote" if "url" in process else "confined" if process["enforcement"]["confined"] else "not confined"
    )
    return f"{how}: {'; '.join(container['openings'])}" if container else how


def _awaiting_operator(id: str, described: Json) -> Iterator[Finding]:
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
    fix = f"Read `keelson-mcp update {id} --diff`, then run `keelson-mcp update {id} --accept`."
    if changed := described["changed"]:
        yield Finding("note", f"These tools changed: {', '.join(changed)}.", fix)
    if withheld := described["withheld"]:
        message = f"It is pinned, and these tools changed, so they are withheld: {', '.join(withheld)}."
        yield Finding("problem", message, fix)
