"""The checks behind `keelson-mcp doctor`. A feature adds its own with `Doctor.add(name, check)`."""

import asyncio
import contextlib
import shlex
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import apsw

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.guardian.disks import Disk, amount, size_on_disk
from keelson_mcp.guardian.kernel import Kernel, probe
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.servers.server import Server
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import read_config
from keelson_mcp.settings.variables import literal, variables
from keelson_mcp.status import Status
from keelson_mcp.store import audit
from keelson_mcp.store.database import connect, log_of, read, refusal_for, saved_logs
from keelson_mcp.store.ledger import Ledger
from keelson_mcp.store.reserve import NAME, RESERVE_BYTES, SPARE
from keelson_mcp.store.vault import Vault
from keelson_mcp.store.vault_files import VALUES
from keelson_mcp.tools.auth import probe_auth
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.policy.misses import miss, restrictions

CHECK_SECONDS = 120
_WITHOUT_LISTENER = (
    "Landlock still confines, but denials are not seen: nobody is asked, and a server may hide one. "
    "Children have no /proc entry, no /tmp or /dev/shm by name and, before Linux 7.1, no unix sockets. "
    "They can change the mode and times of any file of yours. "
    "Before Linux 5.19 they cannot rename across folders, so uv cannot install."
)
_WITHOUT_LISTENER_FIX = (
    "Grant each server its paths with `keelson-mcp grant`. Bun and browsers need `--read /proc`."
)


@dataclass(frozen=True, slots=True)
class Finding:
    status: Literal["ok", "note", "problem"]
    """A note is worth knowing, but nothing is broken."""
    message: str
    fix: str = ""

    @classmethod
    def of(
        cls, refusal: Refusal, fix: str = "Correct that, and run `keelson-mcp doctor` again."
    ) -> "Finding":
        """To be asked from outside a project is no fault of the set-up."""
        return cls(
            "note" if refusal.code == "no_project" else "problem", refusal.message, refusal.remedy or fix
        )

    def row(self, check: str) -> Json:
        return {"check": check} | asdict(self)


Check = Callable[[Caller], AsyncIterator[Finding]]
"""Yields what it finds. A `Refusal` that it raises is a problem, and the remedy is its fix."""


class Doctor:
    def __init__(self, status: Status, vault: Vault, ledger: Ledger, executor: Executor) -> None:
        self._status, self._vault, self._ledger, self._executor = status, vault, ledger, executor
        self._checks: dict[str, Check] = {
            "kernel": self._kernel,
            "config": self._config,
            "project": self._project,
            "vault": self._secrets,
            "disk": self._disk,
            "store": self._store,
            "ledger": self._chain,
            "http": self._http,
            "telemetry": self._telemetry,
        }

    def add(self, name: str, check: Check) -> None:
        self._checks[name] = check

    async def examine(self, caller: Caller) -> list[Json]:
        """Run the checks at once. One that fails or stalls costs the others nothing."""
        own = self._status.servers.of(caller).values()
        servers = [*own, *(server for server in self._status.servers if server not in own)]
        checks = self._checks | {
            f"server {s.id if s in own else s.key}": partial(self._server, s) for s in servers
        }
        checks |= {f"rib {rib['id']}": partial(self._rib, rib) for rib in self._status.ribs.describe()}
        found = await asyncio.gather(*(_run(name, check, caller) for name, check in checks.items()))
        found.append(await _run("policy", self._patterns, caller))  # Now that the servers are listed.
        return [row for rows in found for row in rows]

    async def _kernel(self, caller: Caller) -> AsyncIterator[Finding]:
        settings = self._status.settings
        kernel = await self._status.guardian.kernel()
        yield judge_kernel(kernel, settings.config.unconfined, settings.home)
        if not settings.config.guard_projects:
            message = "Confined code that may write a project can write its git hooks and agents' config."
            yield Finding("note", message, "Remove `guard_projects = false` from config.toml.")
        elif kernel.no_listener:
            message = (
                "With no listener, a project is guarded by a narrower grant: only its files and folders that "
                "exist can be written, so nothing can be added at its top, and git cannot commit."
            )
            yield Finding("note", message, "`guard_projects = false` at the top of config.toml lifts that.")
        if kernel.no_listener:
            yield Finding(
                "note",
                f"There is no seccomp listener here: {kernel.no_listener}. {_WITHOUT_LISTENER}",
                _WITHOUT_LISTENER_FIX,
            )

    async def _config(self, caller: Caller) -> AsyncIterator[Finding]:
        if error := self._status.settings.error:
            yield Finding.of(error, "Correct the file. Until then, the last good config serves.")
        else:
            yield _valid(self._status.settings.home)

    async def _project(self, caller: Caller) -> AsyncIterator[Finding]:
        if not (project := self._status.trust.describe(caller.project)):
            return
        fix = "Read it, then run `keelson-mcp trust` in this project."
        if project["error"]:
            yield Finding("problem", project["error"], fix)
        elif project["trusted"]:
            yield Finding("ok", "This project is trusted.")

    async def _patterns(self, caller: Caller) -> AsyncIterator[Finding]:
        status = self._status
        config, offers = status.settings.config, status.servers.registry.offers(caller)
        ids = [*(server.id for server in status.servers), *(rib["id"] for rib in status.ribs.describe())]
        unlisted = {id for id in ids if id not in offers or not offers[id].tools}
        for pattern, place in [
            *restrictions(config.policy, "config.toml"),
            *restrictions(status.trust.standing(caller.project).config.policy, "the project's config"),
            *((pattern, "[expose] hide in config.toml") for pattern in config.expose.hide),
        ]:
            if remedy := miss(pattern, offers, unlisted):
                yield Finding("note", f"{pattern!r}, of {place}, matches no tool here.", remedy)

    async def _secrets(self, caller: Caller) -> AsyncIterator[Finding]:
        vault, names = self._vault, self._vault.names()
        if vault.backend == "keyring" and not names:
            try:
                await vault.check(caller.env)
            except Refusal as refusal:
                yield Finding("note", f"No secrets are stored. {refusal.message}", refusal.remedy)
                return
        for name in names:
            await vault.get(name, caller.env)
        file = f"{self._status.settings.home.root / VALUES}, which is not encrypted"
        place = file if vault.backend == "file" else "the OS keyring"
        yield Finding("ok", f"{_count(len(names), 'secret')} in {place}.")

    def _is_short_of_room(self) -> bool:
        disk = self._status.guardian.writers.disks[0]
        return (free := disk.free()).bytes < RESERVE_BYTES or free.files < disk.short.files

    async def _disk(self, caller: Caller) -> AsyncIterator[Finding]:
        writers = self._status.guardian.writers
        for refusal in writers.barred:
            yield Finding.of(refusal)
        if self._is_short_of_room():
            yield await asyncio.to_thread(_what_fills, writers.disks[0], self._status.settings.home)

    async def _store(self, caller: Caller) -> AsyncIterator[Finding]:
        yield await read(self._ledger.path, partial(_integrity, self._status.settings.home))
        if (fault := self._ledger.fault) and not self._is_short_of_room():
            yield Finding.of(fault)
        for log in saved_logs(self._ledger.path):
            message = f"{log} is a write-ahead log that could not be replayed, so its changes are lost."
            yield Finding("note", message, "Restore a backup if you need them. Otherwise delete that file.")

    async def _chain(self, caller: Caller) -> AsyncIterator[Finding]:
        if error := self._status.retention.error:
            yield Finding.of(error)
        rows = (await audit.verify(self._ledger))["rows"]
        bound = self._status.settings.config.ledger.max_mb
        kept = f"Past {bound} MB ([ledger] max_mb), the oldest are pruned." if bound else "All are kept."
        yield Finding("ok", f"{_count(rows, 'row')} verified. {kept}")

    async def _http(self, caller: Caller) -> AsyncIterator[Finding]:
        status = self._status
        if status.url_error:
            yield Finding(
                "problem", status.url_error, "Free the port or change it. Clients on stdio still work."
            )
        elif status.url is None:
            yield Finding("ok", "HTTP and WebSocket are off.")
        elif status.settings.config.http.require_token:
            yield Finding("ok", f"Listening on {status.url}.")
        else:
            message = f"{status.url} needs no token, so any local program, or server, can call your tools."
            yield Finding("note", message, "Remove `require_token = false` from [http].")

    async def _telemetry(self, caller: Caller) -> AsyncIterator[Finding]:
        if error := (self._status.telemetry.describe() or {}).get("error"):
            yield Finding("problem", error, "Correct [telemetry] in config.toml, or start the collector.")

    async def _server(self, server: Server, caller: Caller) -> AsyncIterator[Finding]:
        if server not in self._status.servers.of(caller).values():
            yield Finding(
                "note", "This project does not have it.", "Run `keelson-mcp doctor` in one that does."
            )
            return
        if not server.entry.enabled:
            yield Finding("note", "It is disabled.")
            return
        home = self._status.settings.home
        findings = await self._missing(server, caller) or await _try_out(server, caller, home)
        for finding in [*findings, *_credentials(server, caller, home)]:
            yield finding

    async def _rib(self, described: Json, caller: Caller) -> AsyncIterator[Finding]:
        if (rib := self._status.ribs.active.get(described["id"])) is None:
            if error := described["error"]:
                yield Finding("problem", error, "Until then, it has no tools, and what it judges is denied.")
            else:
                yield Finding("note", "It is disabled, as KEELSON_RIBS does not name it.")
            return
        await rib.start(caller)
        confined = all(process["enforcement"]["confined"] for process in rib.describe(caller)["processes"])
        yield Finding("ok", f"{_count(described['tools'], 'tool')}, {'' if confined else 'not '}confined.")
        if "auth" in rib.manifest.hooks:
            auth = await probe_auth(rib.source, self._executor, caller.env)
            if auth.ok:
                yield Finding("ok", f"Its credentials work. {auth.detail}".strip())
            else:
                fix = f"Set what it needs with `keelson-mcp secret set rib_{rib.id}_NAME`."
                yield Finding("problem", f"Its credentials do not work. {auth.detail}".strip(), fix)

    async def _missing(self, server: Server, caller: Caller) -> list[Finding]:
        """Every secret and variable that is lacking. A start would stop at the first."""
        values = server.values(caller)
        missing = []
        for variable in dict.fromkeys(v for text in server.entry.templates() for v in variables(text)):
            try:
                if variable.kind == "secret":
                    await self._vault.get(variable.name, caller.env)
                else:
                    values.of(variable)
            except Refusal as refusal:
                missing.append(Finding.of(refusal))
        return list(dict.fromkeys(missing))


def declare(rib: Rib, physician: Doctor) -> None:
    @rib.tool(
        operator_only=True, capabilities=["execute"], timeout=CHECK_SECONDS + 5, max_output=MAX_MESSAGE_BYTES
    )
    async def doctor(ctx: RibContext) -> Any:
        """Check the host and start each server, and give a fix for every problem."""
        return {"checks": await physician.examine(ctx.caller)}


def without_host(home: Home, why: Refusal) -> list[Json]:
    """What can be told when the host will not start or answer. It changes nothing in the home."""
    unconfined = False
    try:
        unconfined, config = read_config(home.config).unconfined, _valid(home)
    except Refusal as refusal:
        config = Finding.of(refusal)
    found = {"kernel": judge_kernel(probe(), unconfined, home), "config": config}
    cause = Finding.of(why)
    if why.code.startswith("database_"):
        found["store"] = cause
    elif home.database.is_file():
        found["store"] = _closed_store(home)
    unchecked = "the servers, the vault and the ledger were not checked"
    if any(finding.status == "problem" and finding.message in why.message for finding in found.values()):
        found["host"] = Finding("note", f"It cannot run until that is fixed, so {unchecked}.")
    else:
        found["host"] = replace(cause, message=f"{cause.message}\nWithout it, {unchecked}.")
    return [finding.row(name) for name, finding in found.items()]


def agents(home: Home, env: Mapping[str, str], folder: Path, url: str | None) -> list[Json]:
    """How each installed agent is connected. It needs no host; `url` is that of one that runs."""
    from keelson_mcp.clients.connect.wiring import wiring

    try:
        wirings = wiring(home, env, folder, url)
    except Refusal as refusal:
        unchecked = Finding("note", "They are not checked until the config loads.")
        return [(unchecked if refusal.code == "bad_config" else Finding.of(refusal)).row("clients")]
    findings = {
        each: {
            "connected": Finding("ok", f"Connected by {each.transport}, in {each.file}."),
            "broken": Finding("problem", each.problem, each.fix),
            "not connected": Finding("note", "It is installed, but not connected.", each.fix),
        }.get(each.state)
        for each in wirings
    }
    return [finding.row(f"client {each.client}") for each, finding in findings.items() if finding]


def judge_kernel(kernel: Kernel, unconfined: bool, home: Home) -> Finding:
    if not kernel.lacks:
        enforced = f"Landlock ABI {kernel.abi} and seccomp confine servers."
        if kernel.signals:
            return Finding("ok", enforced)
        return Finding("note", f"{enforced} They can still signal your processes.", "Linux 6.12 stops that.")
    lack = f"Nothing can be confined here: {kernel.lacks}."
    if unconfined:
        return Finding("note", f"{lack} Servers run with all your rights, as `unconfined = true` allows.")
    return Finding(
        "problem",
        f"{lack} Everything but confined processes works: local servers, ribs and shell nodes are refused.",
        f"Use a kernel with Landlock, or put `unconfined = true` at the top of {home.config}.",
    )


async def _run(name: str, check: Check, caller: Caller) -> list[Json]:
    findings = []
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            async for finding in check(caller):
                findings.append(finding)
    except Refusal as refusal:
        findings.append(Finding.of(refusal))
    except TimeoutError:
        fix = "Run `keelson-mcp doctor` again. For a server, `keelson-mcp logs ID` shows what it is doing."
        findings.append(Finding("problem", f"The check did not finish in {CHECK_SECONDS} s.", fix))
    except Exception as error:
        message = f"The check failed with {type(error).__name__}: {error}."
        findings.append(Finding("problem", message, "This is a fault in keelson-mcp: please report it."))
    return [finding.row(name) for finding in findings]


async def _try_out(server: Server, caller: Caller, home: Home) -> list[Finding]:
    from keelson_mcp.clients import containers

    container = containers.describe(server, caller, home)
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
        outcome = Finding("ok", f"{_count(len(offer.tools), 'tool')}, {how}.")
    except Refusal as refusal:
        outcome = Finding.of(refusal, logs)
    except RpcError as error:
        outcome = Finding("problem", f"It did not list its tools: {error.message[:500]}", logs)
    described = server.describe(caller)
    untold = [denial for denial in described["denied"] if denial["what"] not in outcome.message]
    return [outcome, *_held_back(server.id, described | {"denied": untold})]


def _credentials(server: Server, caller: Caller, home: Home) -> list[Finding]:
    from keelson_mcp.clients.credential_places import ungranted
    from keelson_mcp.clients.draft import Draft

    folder = caller.project.checkout if caller.project else home.server_home(server.key)
    pointers = ungranted(Draft.of(server.entry, server.key, folder, caller.env, home))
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


def _valid(home: Home) -> Finding:
    return Finding("ok", f"{home.config} {'is valid' if home.config.exists() else 'does not exist yet'}.")


def _what_fills(disk: Disk, home: Home) -> Finding:
    owned = [*home.root.glob("servers/*"), *home.root.glob("ribs/*")]
    others = [path for path in home.root.iterdir() if path.name not in ("servers", "ribs", NAME, SPARE)]
    sizes = {
        path: sum(size_on_disk(found) for _, found in disk.files([str(path)], seconds=5))
        for path in (*owned, *others)
    }
    largest, free = sorted(sizes, key=lambda path: -sizes[path])[:3], disk.free()
    message = (
        f"The home's disk is full but for {amount(free.bytes)} and {free.files} files. Without room, "
        f"every call is refused. Of the {amount(shutil.disk_usage(home.root).used)} in use, the home has: "
        f"{', '.join(f'{path} {amount(sizes[path])}' for path in largest)}."
    )
    if largest[0].name.startswith(home.database.name):
        return Finding("problem", message, "Make room, as with `keelson-mcp ledger prune --keep 1000`.")
    return Finding(
        "problem", message, f"Delete what is not needed in {largest[0]}, or elsewhere on that disk."
    )


def _integrity(home: Home, db: apsw.Connection) -> Finding:
    faults = [fault for (fault,) in db.execute("PRAGMA integrity_check(3)")]
    if faults == ["ok"]:
        return Finding("ok", f"{home.database} passes SQLite's integrity check.")
    return Finding.of(refusal_for(home.database, apsw.CorruptError("; ".join(faults))))


def _closed_store(home: Home) -> Finding:
    has_log = log_of(home.database).exists()
    try:
        with contextlib.closing(connect(home.database)) as db:
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(has_log))
            return _integrity(home, db)
    except apsw.Error as error:
        return Finding.of(refusal_for(home.database, error))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
