"""Asks the user whether to grant what a server was denied, and stores the unanswered requests."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import apsw

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.servers.local.sandbox_settings import (
    NETWORK,
    project_key,
    sandbox_for,
    save,
    variables_for,
    with_project_grants,
)
from keelson_mcp.features.servers.trim_rows import keep_newest
from keelson_mcp.guardian import Sandbox
from keelson_mcp.guardian.default_paths import follow
from keelson_mcp.guardian.denials.advice import GrantAdvice
from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.denials.messages import server_note
from keelson_mcp.guardian.launch import holds_user_home
from keelson_mcp.guardian.profile import within
from keelson_mcp.projects.detect import find_project
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.settings.base import ProjectGrants, ServerSandboxSettings
from keelson_mcp.settings.network_rules import parse_host
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import literal
from keelson_mcp.tools import timeout
from keelson_mcp.tools.config_variables import ConfigVariables
from keelson_mcp.tools.executor import new_trace

MAX_WAITING = 10
ANSWER_SECONDS = 600
ALWAYS, THIS_PROJECT, NO = "always", "this project", "no"


class ServerPermissions:
    """`key` has a dot in it if the server is a project's own, whose config the host does not edit."""

    def __init__(self, key: str, entry: ServerEntry, core: Core, editing: asyncio.Lock) -> None:
        self.entry = entry
        self.answered: ServerEntry | None = None
        """The entry as the last answer left it. Running processes need no restart for that one."""
        self._key, self._core, self._editing = key, core, editing
        self._id, _, self._of_project = key.partition(".")
        self._digest = hashlib.sha256(
            entry.model_dump_json(exclude={"sandbox"}, exclude_defaults=True).encode()
        ).digest()

    def _values(self, caller: Caller) -> ConfigVariables:
        return variables_for(self._key, caller, self._core.home)

    def is_granted(self, advice: GrantAdvice, caller: Caller) -> bool:
        return self._allows(advice.grants[0].path, advice.denial.access, self._values(caller))

    def is_declined(self, denial: Denial, caller: Caller) -> bool:
        return self._declines(NETWORK if denial.action == "network" else denial.subject, self._values(caller))

    def _allows(self, path: str, access: str, values: ConfigVariables) -> bool:
        if self.entry.sandbox is None:
            return True
        with contextlib.suppress(Refusal, OSError):
            sandbox = sandbox_for(self.entry.sandbox, values)
            held = [*sandbox.write, *sandbox.write_credentials]
            held += [*sandbox.read, *sandbox.read_credentials] if access == "read" else []
            return any(within(path, folder) for folder in self._real(held, values))
        return False

    def _declines(self, subject: str, values: ConfigVariables) -> bool:
        declined = self.entry.sandbox.declined if self.entry.sandbox else []
        if subject == NETWORK:
            return NETWORK in declined
        with contextlib.suppress(Refusal, OSError):
            paths = [values.path(template) for template in declined if template != NETWORK]
            # Declining the home, or a folder above it, does not decline everything inside.
            return any(
                subject == folder
                or (within(subject, folder) and not holds_user_home(Path(folder), values.env))
                for folder in self._real(paths, values)
            )
        return False

    def _real(self, paths: list[Path], values: ConfigVariables) -> Iterator[str]:
        """Resolve the paths, skipping any that goes through a link the server could have made."""
        sandbox = sandbox_for(self.entry.sandbox, values) if paths and self.entry.sandbox else Sandbox()
        writable = [os.path.realpath(path) for path in (values.private_home, *sandbox.write)]
        for path in paths:
            real, links = follow(path, may_be_missing=True)
            if not any(within(link, folder) for link in links for folder in writable):
                yield real

    async def ask(self, advice: GrantAdvice, call: Call) -> None:
        """A declined or dismissed form is not an answer, since headless clients do that automatically."""
        caller = call.caller
        if self._of_project or caller.kind != "client" or "elicitation" not in call.channel.capabilities:
            return
        choices = [*([THIS_PROJECT] if caller.project and self.entry.share != "user" else []), ALWAYS, NO]
        # There is no default, so a client that accepts forms automatically grants nothing.
        fields: Json = {"allow": {"type": "string", "title": "Allow it?", "enum": choices}}
        if advice.denial.access == "read" and advice.may_be_written:  # Or it may soon have to ask again.
            fields["write"] = {"type": "boolean", "title": "Let it write there too", "default": False}
        form = {"type": "object", "properties": fields, "required": ["allow"]}
        with contextlib.suppress(Refusal, RpcError, TimeoutError):
            with timeout.paused():
                async with asyncio.timeout(ANSWER_SECONDS):
                    params = {"message": self._question(advice), "requestedSchema": form}
                    reply = await call.channel.ask("elicitation/create", params)
            match reply:
                case {"action": "accept", "content": {"allow": str(answer)}} if answer in choices:
                    writes = "write" in fields and reply["content"].get("write") is True
                    access = "write" if writes else advice.denial.access
                    await asyncio.shield(self._save_answer(advice, call, answer, access))

    def _question(self, advice: GrantAdvice) -> str:
        denial, path = advice.denial, advice.grants[0].path
        wanted, scope = f"{denial.access} {path}", ""
        if advice.kind == "project":
            wanted = f"{'write in' if denial.access == 'write' else 'read'} this project, {path}"
            scope = f' "{ALWAYS}" allows that in every project.'
        detail = "" if path == denial.subject else f" It tried to {denial.attempt}."
        return f"{self._id} wants to {wanted}.{detail}{scope} Your answer is remembered."

    async def _save_answer(self, advice: GrantAdvice, call: Call, answer: str, access: str) -> None:
        core, caller = self._core, call.caller
        async with self._editing:
            core.settings.reload_or_refuse()
            if core.settings.config.servers.get(self._id) != self.entry or not (old := self.entry.sandbox):
                raise Refusal("server_changed", f"The entry of {self._id} changed while the user was asked.")
            asked = {"server": self._id, "access": access, "path": advice.grants[0].path}
            core.ledger.event(
                "sandbox.answered",
                actor=f"human:{caller.name}",
                project=caller.project_id,
                trace=call.trace or new_trace(),
                parent=call.intent,
                payload=core.redactor.record(asked | {"denied": advice.denial.what, "answer": answer}),
            )
            new = _answered(old, advice, answer, access, caller.project)
            self.answered = self.entry.model_copy(update={"sandbox": new})
            await save(core.settings, self._id, old, new)

    def report(self, advice: GrantAdvice, caller: Caller) -> Json:
        allowed = advice.kind in ("project", "ordinary") and self.is_granted(advice, caller)
        note, command = server_note(self._id, advice, of_project=bool(self._of_project), allowed=allowed)
        if not (allowed or advice.denial.probe):
            self._store_request(advice, command, caller)
        return {"what": advice.denial.what, "grant": command, "note": note}

    def _store_request(self, advice: GrantAdvice, command: str | None, caller: Caller) -> None:
        denial, db = advice.denial, self._core.db
        row: Json = {"what": denial.what, "grant": command, "kind": advice.kind, "options": advice.options}
        row["path"] = advice.grants[0].path if advice.grants else NETWORK if advice.kind else denial.subject
        row["warning"] = advice.warning.strip()
        row["project"] = caller.project and str(caller.project.checkout)
        name = ascii(advice.options or denial.what)
        body = encode(self._core.redactor.records.apply(row))
        with contextlib.suppress(apsw.Error), db:  # The caller gets the note even if this fails.
            db.execute(
                "INSERT OR REPLACE INTO denials VALUES (?, ?, ?, ?)",
                (self._key, hashlib.sha256(name.encode()).digest(), self._digest, body),
            )
            keep_newest(db, "denials", MAX_WAITING, server=self._key)

    def waiting(self, caller: Caller) -> list[Json]:
        """Oldest first. A client sees those of its own project."""
        query = "SELECT body FROM denials WHERE server = ? AND entry = ? ORDER BY rowid"
        try:
            rows = [decode(body) for (body,) in self._core.db.execute(query, (self._key, self._digest))]
        except apsw.CorruptError:
            return []  # `doctor` reports the damage.
        own = caller.project and str(caller.project.checkout)
        return [
            row
            for row in rows
            if (caller.is_operator or row["project"] == own) and not self._is_answered(row, caller)
        ]

    def _is_answered(self, row: Json, caller: Caller) -> bool:
        project = row["project"] and find_project(Path(row["project"]))
        values, sandbox = replace(self._values(caller), project=project), self.entry.sandbox
        if sandbox is None or self._declines(row["path"], values):
            return True
        match row["options"]:
            case [_, place, *_] if row["kind"] == "guarded":  # A grant of the folder around it is not enough.
                named = [path for own in sandbox.projects.values() for path in (*own.read, *own.write)]
                named += [*sandbox.read, *sandbox.write]
                return any(values.place(path) == values.place(place.rstrip("/")) for path in named)
            case ["--read" | "--write" as option, *_]:
                return self._allows(row["path"], option[2:], values)
            case ["--network", host] if isinstance(sandbox.network, list) and host != "all":
                return any(parse_host(rule).admits(parse_host(host)) for rule in sandbox.network)
            case ["--network", _]:
                return sandbox.network is True
        return False

    def forget(self) -> None:
        with contextlib.suppress(apsw.Error):
            self._core.db.execute("DELETE FROM denials WHERE server = ?", (self._key,))


def _answered(
    old: ServerSandboxSettings, advice: GrantAdvice, answer: str, access: str, project: Project | None
) -> ServerSandboxSettings:
    if answer == NO:
        return old.model_copy(update={"declined": [*old.declined, literal(advice.grants[0].path)]})
    if answer == ALWAYS or project is None:
        return old.model_copy(update={access: [*getattr(old, access), advice.place]})
    held = old.projects.get(project_key(project), ProjectGrants())
    return with_project_grants(
        old, project, held.model_copy(update={access: [*getattr(held, access), advice.place]})
    )
