"""The core's checks for `keelson-mcp doctor`, in the order of its report."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

import apsw

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.database.connection import connect, log_of, read, refusal_for, saved_logs
from keelson_mcp.database.disk_reserve import NAME, RESERVE_BYTES, SPARE
from keelson_mcp.feature import Check, Finding
from keelson_mcp.guardian.linux.kernel import Kernel, probe
from keelson_mcp.guardian.processes.disks import Disk, format_size, size_on_disk
from keelson_mcp.ledger import verify
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import read_config
from keelson_mcp.system.plural import count
from keelson_mcp.vault.files import VALUES

_WITHOUT_LISTENER = (
    "Landlock still confines, but denials are not seen: nobody is asked, and a server may hide one. "
    "Children have no /proc entry, no /tmp or /dev/shm by name and, before Linux 7.1, no unix sockets. "
    "They can change the mode and times of any file of yours. "
    "Before Linux 5.19 they cannot rename across folders, so uv cannot install."
)


def core_checks(core: Core) -> dict[str, Check]:
    checks = {
        "kernel": _kernel,
        "config": _config,
        "project": _project,
        "vault": _vault,
        "disk": _disk,
        "store": _store,
        "ledger": _ledger,
        "http": _http,
        "telemetry": _telemetry,
    }
    return {name: partial(check, core) for name, check in checks.items()}


def without_host(home: Home, why: Refusal) -> list[Json]:
    """Run the checks that need no host, for when it will not start or answer. They change nothing."""
    unconfined = False
    try:
        unconfined, config = read_config(home.config).unconfined, _valid_config(home)
    except Refusal as refusal:
        config = Finding.of(refusal)
    found = {"kernel": kernel_finding(probe(), unconfined, home), "config": config}
    cause = Finding.of(why)
    if why.code.startswith("database_"):
        found["store"] = cause
    elif home.database.is_file():
        found["store"] = _integrity_without_host(home)
    unchecked = "the servers, the vault and the ledger were not checked"
    if any(finding.status == "problem" and finding.message in why.message for finding in found.values()):
        found["host"] = Finding("note", f"It cannot run until that is fixed, so {unchecked}.")
    else:
        found["host"] = replace(cause, message=f"{cause.message}\nWithout it, {unchecked}.")
    return [finding.row(name) for name, finding in found.items()]


async def _kernel(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    config, kernel = core.settings.config, await core.guardian.kernel()
    yield kernel_finding(kernel, config.unconfined, core.home)
    if not config.guard_projects:
        message = "Confined code that may write a project can write its git hooks and agents' config."
        yield Finding("note", message, "Remove `guard_projects = false` from config.toml.")
    elif kernel.no_listener:
        message = (
            "With no listener, a project is guarded by a narrower grant: only its files and folders that "
            "exist can be written, so nothing can be added at its top, and git cannot commit."
        )
        yield Finding("note", message, "`guard_projects = false` at the top of config.toml lifts that.")
    if kernel.no_listener:
        message = f"There is no seccomp listener here: {kernel.no_listener}. {_WITHOUT_LISTENER}"
        fix = "Grant each server its paths with `keelson-mcp grant`. Bun and browsers need `--read /proc`."
        yield Finding("note", message, fix)


def kernel_finding(kernel: Kernel, unconfined: bool, home: Home) -> Finding:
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


async def _config(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    if error := core.settings.error:
        yield Finding.of(error, "Correct the file. Until then, the last good config serves.")
    else:
        yield _valid_config(core.home)


def _valid_config(home: Home) -> Finding:
    return Finding("ok", f"{home.config} {'is valid' if home.config.exists() else 'does not exist yet'}.")


async def _project(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    if not (project := core.trust.describe(caller.project)):
        return
    fix = "Read it, then run `keelson-mcp trust` in this project."
    if project["error"]:
        yield Finding("problem", project["error"], fix)
    elif project["trusted"]:
        yield Finding("ok", "This project is trusted.")


async def _vault(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    vault, names = core.vault, core.vault.names()
    if vault.backend == "keyring" and not names:
        try:
            await vault.check(caller.env)
        except Refusal as refusal:
            yield Finding("note", f"No secrets are stored. {refusal.message}", refusal.remedy)
            return
    for name in names:
        await vault.get(name, caller.env)
    file = f"{core.home.root / VALUES}, which is not encrypted"
    place = file if vault.backend == "file" else "the OS keyring"
    yield Finding("ok", f"{count(len(names), 'secret')} in {place}.")


async def _disk(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    writers = core.guardian.writers
    for refusal in writers.blocked:
        yield Finding.of(refusal)
    if _is_short_of_room(core):
        yield await asyncio.to_thread(_full_disk, writers.disks[0], core.home)


def _is_short_of_room(core: Core) -> bool:
    disk = core.guardian.writers.disks[0]
    return (free := disk.free()).bytes < RESERVE_BYTES or free.files < disk.threshold.files


def _full_disk(disk: Disk, home: Home) -> Finding:
    owned = [*home.root.glob("servers/*"), *home.root.glob("ribs/*")]
    others = [path for path in home.root.iterdir() if path.name not in ("servers", "ribs", NAME, SPARE)]
    sizes = {
        path: sum(size_on_disk(found) for _, found in disk.files([str(path)], seconds=5))
        for path in (*owned, *others)
    }
    largest, free = sorted(sizes, key=lambda path: -sizes[path])[:3], disk.free()
    message = (
        f"The home's disk is full but for {format_size(free.bytes)} and {free.files} files. Without room, "
        f"every call is refused. Of the {format_size(shutil.disk_usage(home.root).used)} in use, "
        f"the home has: {', '.join(f'{path} {format_size(sizes[path])}' for path in largest)}."
    )
    if largest[0].name.startswith(home.database.name):
        fix = "Make room, as with `keelson-mcp ledger prune --keep 1000`."
    else:
        fix = f"Delete what is not needed in {largest[0]}, or elsewhere on that disk."
    return Finding("problem", message, fix)


async def _store(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    yield await read(core.ledger.path, partial(_integrity, core.home))
    if (fault := core.ledger.fault) and not _is_short_of_room(core):
        yield Finding.of(fault)
    for log in saved_logs(core.ledger.path):
        message = f"{log} is a write-ahead log that could not be replayed, so its changes are lost."
        yield Finding("note", message, "Restore a backup if you need them. Otherwise delete that file.")


def _integrity(home: Home, db: apsw.Connection) -> Finding:
    faults = [fault for (fault,) in db.execute("PRAGMA integrity_check(3)")]
    if faults == ["ok"]:
        return Finding("ok", f"{home.database} passes SQLite's integrity check.")
    return Finding.of(refusal_for(home.database, apsw.CorruptError("; ".join(faults))))


def _integrity_without_host(home: Home) -> Finding:
    has_log = log_of(home.database).exists()
    try:
        with contextlib.closing(connect(home.database)) as db:
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(has_log))
            return _integrity(home, db)
    except apsw.Error as error:
        return Finding.of(refusal_for(home.database, error))


async def _ledger(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    if error := core.retention.error:
        yield Finding.of(error)
    rows = (await verify.verify(core.ledger))["rows"]
    bound = core.settings.config.ledger.max_mb
    kept = f"Past {bound} MB ([ledger] max_mb), the oldest are pruned." if bound else "All are kept."
    yield Finding("ok", f"{count(rows, 'row')} verified. {kept}")


async def _http(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    if core.http.error:
        yield Finding("problem", core.http.error, "Free the port or change it. Clients on stdio still work.")
    elif core.http.url is None:
        yield Finding("ok", "HTTP and WebSocket are off.")
    elif core.settings.config.http.require_token:
        yield Finding("ok", f"Listening on {core.http.url}.")
    else:
        message = f"{core.http.url} needs no token, so any local program, or server, can call your tools."
        yield Finding("note", message, "Remove `require_token = false` from [http].")


async def _telemetry(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    if error := (core.telemetry.describe() or {}).get("error"):
        yield Finding("problem", error, "Correct [telemetry] in config.toml, or start the collector.")
