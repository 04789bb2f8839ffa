"""Turns a server's entry into a target that can be started for one caller.

Nothing is taken from the host's own working directory or environment.
"""

import contextlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.servers.connection import Target
from keelson_mcp.features.servers.inline_credentials import MIN_LENGTH, names_a_credential
from keelson_mcp.features.servers.local.child import ChildTarget
from keelson_mcp.features.servers.local.denial_watcher import Permissions
from keelson_mcp.features.servers.local.packages.installs import Installs
from keelson_mcp.features.servers.local.packages.target import PackageTarget, package_command
from keelson_mcp.features.servers.local.sandbox_settings import earlier_data, mark_real_home, sandbox_for
from keelson_mcp.features.servers.local.untrusted_code import PROJECT, Place, ProjectCode, screen
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.remote.endpoint import Endpoint, locate
from keelson_mcp.features.servers.remote.headers_helper import HeadersHelper
from keelson_mcp.features.servers.remote.loop_guard import host_mark
from keelson_mcp.features.servers.remote.oauth import client_credentials
from keelson_mcp.features.servers.remote.target import RemoteTarget
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.inherited_limits import InheritedLimits
from keelson_mcp.guardian.launch import holds_user_home, user_homes
from keelson_mcp.projects.detect import is_among
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import Variable, fill, variables
from keelson_mcp.system.http_client import ClientCertificate
from keelson_mcp.system.proxies import is_loopback
from keelson_mcp.tools.config_variables import ConfigVariables

_FOLLOWS_THE_PROJECT = re.compile(r"PWD|CWD|PROJECT|WORKSPACE")


@dataclass(frozen=True)
class TargetResolver:
    core: Core
    installs: Installs

    async def resolve(
        self,
        entry: ServerEntry,
        values: ConfigVariables,
        caller: Caller,
        log: ServerLog,
        permissions: Permissions,
    ) -> Target:
        values = await values.with_secrets(self.core.vault, entry.templates())
        if entry.command is None:
            return self._remote(entry, values, log)
        entry = self._without_untrusted_code(entry, self._launch(entry, values, caller), values)
        launch = self._launch(entry, values, caller)
        # Agents differ in PATH, which matters only where it finds another program.
        command, search = launch.argv[0], values.env.get("PATH", os.defpath)
        program = shutil.which(command, path=search) if "/" not in command else None
        umask = InheritedLimits.of(values.env).umask
        identity = program, launch.argv, launch.cwd, frozenset(launch.env.items()), launch.sandbox, umask
        project = _granted_project(entry, launch.sandbox, values.project)
        roots = [{"uri": project.as_uri(), "name": project.name}] if project else []
        child = ChildTarget(
            values.id,
            launch,
            identity,
            roots if entry.roots else None,
            self.core.guardian,
            log,
            permissions,
            caller,
        )
        return self._package(child, entry, values) or child

    def _without_untrusted_code(
        self, entry: ServerEntry, launch: Launch, values: ConfigVariables
    ) -> ServerEntry:
        """Adjust or refuse an entry that would run the code of an untrusted project."""
        project, marked = values.project, partial(_marked, values)
        if not project or self.core.trust.state(project).trusted or is_among(project, entry.projects or ()):
            return entry
        words = [fill(word, marked) for word in (entry.command or "", *entry.args)]
        argv = [words[0] if PROJECT in words[0] else launch.argv[0], *words[1:]]
        env = {name: fill(value, marked) for name, value in entry.env.items()}
        is_fixed = fill(entry.cwd or "", marked).startswith(("/", "~"))
        fetched = package_command(launch, own_folder=_has_own_folder(entry)) is not None
        is_there = not is_fixed and launch.cwd and launch.cwd.is_relative_to(project.checkout)
        readable = bool(entry.cwd or _granted_project(entry, launch.sandbox, project))
        try:
            place = Place(project.checkout, launch.cwd if is_there else None, readable)
            safe_at = screen(argv, env, place, fetched=fetched)
        except ProjectCode as found:
            raise Refusal(
                "untrusted_project",
                f"The server {values.id} would run code from a project that is not trusted: {found}.",
                f"If you trust the project, run `keelson-mcp trust {shlex.quote(str(project.checkout))}`.",
            ) from None
        if safe_at is None:
            return entry
        return entry.model_copy(
            update={"args": [*entry.args[: safe_at - 1], "-P", *entry.args[safe_at - 1 :]]}
        )

    def _package(self, child: ChildTarget, entry: ServerEntry, values: ConfigVariables) -> Target | None:
        own_folder = _has_own_folder(entry)
        if (command := package_command(child.launch, own_folder=own_folder)) is None:
            return None
        argv = (child.launch.argv[0], *(fill(arg, partial(_public, values)) for arg in entry.args))
        public = package_command(replace(child.launch, argv=argv), own_folder=own_folder)
        if public is None or public.request != command.request:
            raise Refusal(
                "secret_in_fetch",
                f"The server {values.id} needs a secret to fetch its package, and a fetch is given none.",
                "Install the package yourself, and give its program as `command`.",
            )
        return PackageTarget(child, command, self.installs)

    def _remote(self, entry: ServerEntry, values: ConfigVariables, log: ServerLog) -> Target:
        env, mark = values.env, host_mark(self.core.home.root)
        endpoint = locate(values.id, entry, values.of, env, _certificate(entry, values))
        for value in endpoint.credentials:
            if len(value) >= MIN_LENGTH:
                self.core.redactor.suspect(value)
        if self._is_this_host(endpoint):  # Listing it would wait for itself until it timed out.
            raise Refusal(
                "self_mount",
                f"The server {values.id} at {endpoint.origin} is this very host, which cannot mount itself.",
                f"Run `keelson-mcp remove {values.id}`, or give it the url and token of another host.",
            )
        helper = self._headers_helper(entry, values, endpoint, log)
        credentials = client_credentials(endpoint, entry, values.text)
        return RemoteTarget(
            endpoint, entry.transport == "sse", mark, self.core.vault, env, log, helper, credentials
        )

    def _headers_helper(
        self, entry: ServerEntry, values: ConfigVariables, endpoint: Endpoint, log: ServerLog
    ) -> HeadersHelper | None:
        """A helper fetches the user's credentials, so it is not confined, and nothing untrusted may steer it.

        An entry for certain projects may have been imported from their files, so it needs their trust.
        """
        if (command := entry.headers_helper) is None:
            return None
        project, cwd = values.project, next((home for home in user_homes(values.env) if home.is_dir()), None)
        follows = any(v.kind == "project" or _FOLLOWS_THE_PROJECT.search(v.name) for v in variables(command))
        if follows or "CLAUDE_PROJECT_DIR" in command or entry.projects is not None or "." in values.id:
            if project is None or not (entry.projects is None or is_among(project, entry.projects)):
                message = f"The headers_helper of {values.id} runs only in a project that has that server."
                raise Refusal("no_project", message, "Run the command there.")
            if not self.core.trust.state(project).trusted:
                raise Refusal(
                    "untrusted_project",
                    f"The headers_helper of {values.id} would run unconfined for an untrusted project.",
                    f"If you trust both, run `keelson-mcp trust {shlex.quote(str(project.checkout))}`.",
                )
            cwd = project.checkout
        env = {name: value for name, value in values.env.items() if name not in ("PATH", "PWD")}
        env |= {
            "CLAUDE_CODE_MCP_SERVER_NAME": values.id.partition(".")[0],
            "CLAUDE_CODE_MCP_SERVER_URL": endpoint.url,
        }
        argv = ("/bin/sh", "-c", values.text(command))
        launch = Launch(argv, cwd, env, values.private_home, None, values.env, real_home=True)
        return HeadersHelper(endpoint, launch, self.core.guardian, self.core.vault.hold, log)

    def _is_this_host(self, endpoint: Endpoint) -> bool:
        """Port and token must both match: a tunnel may have the port, and a copied home the token."""
        if is_loopback(endpoint.url) and self.core.settings.config.http.port in (
            0,
            urlsplit(endpoint.url).port,
        ):
            with contextlib.suppress(OSError, UnicodeError):
                return self.core.home.token.read_text("utf-8-sig").strip() in endpoint.credentials
        return False

    def _launch(self, entry: ServerEntry, values: ConfigVariables, caller: Caller) -> Launch:
        command, table = entry.command or "", entry.sandbox
        if table and "." in values.id and (table.read_credentials or table.write_credentials):
            message = f"The server {values.id} is a project's own, and such a one is never given credentials."
            raise Refusal("dangerous_grant", message, "Add it to your own config, and name them to `grant`.")
        sandbox = sandbox_for(table, values) if table else None
        cwd, real_home = _folder(entry, caller), not table or table.home != "private"
        if table and not table.home and earlier_data(values.private_home, entry.templates()):
            cwd, real_home = _granted_project(entry, sandbox, values.project), False
        elif real_home:
            try:
                mark_real_home(values.private_home)
            except OSError as error:
                raise Refusal(
                    "bad_home", f"{values.private_home} cannot be written: {error.strerror}."
                ) from None
        command = str(values.path(command)) if command.startswith("~/") else values.text(command)
        return Launch(
            argv=(command, *map(values.text, entry.args)),
            cwd=values.path(entry.cwd) if entry.cwd else cwd,
            env={name: values.text(template) for name, template in entry.env.items()},
            private_home=values.private_home,
            sandbox=sandbox,
            caller_env=values.env,
            allow_unconfined=self.core.settings.config.unconfined,
            outside_project=_outside_project(entry, values),
            real_home=real_home,
            project=values.project.checkout if values.project and not _serves_all_projects(entry) else None,
            hides_env=True,
        )


def _certificate(entry: ServerEntry, values: ConfigVariables) -> ClientCertificate | None:
    if not entry.client_cert:
        return None
    key_file = values.place(entry.client_key) if entry.client_key else None
    return ClientCertificate(
        values.place(entry.client_cert), key_file, values.text(entry.client_key_password or "")
    )


def _public(values: ConfigVariables, variable: Variable) -> str:
    """As `values.of`, but a credential is left out."""
    secret = variable.kind == "secret" or (variable.kind == "env" and names_a_credential(variable.name))
    return "" if secret else values.of(variable)


def _marked(values: ConfigVariables, variable: Variable) -> str:
    """As `_public`, but the caller's checkout is `PROJECT` wherever a variable leads to it."""
    value, project = _public(values, variable), values.project
    follows = variable.kind == "project" or _FOLLOWS_THE_PROJECT.search(variable.name)
    if project and follows and os.path.isabs(value):
        with contextlib.suppress(ValueError):
            inside = Path(os.path.realpath(value)).relative_to(project.checkout)
            return f"{PROJECT}/{inside}".removesuffix("/.")
    return value


def _has_own_folder(entry: ServerEntry) -> bool:
    return entry.cwd is not None and os.path.isabs(os.path.expanduser(entry.cwd))


def _outside_project(entry: ServerEntry, values: ConfigVariables) -> tuple[Path, ...]:
    """The grants that depend on the caller's folder, if that is not a repository or holds the home.

    Otherwise none: there, a refused grant is a fault of the entry.
    """
    project = values.project
    if not (project and entry.sandbox):
        return ()
    if project.id != str(project.checkout) and not holds_user_home(project.checkout, values.env):
        return ()
    grants = [*entry.sandbox.read, *entry.sandbox.write]
    elsewhere = replace(values, project=Project(os.devnull, Path(os.devnull)))
    return tuple({*map(values.path, grants)} - {*map(elsewhere.path, grants)})


def _serves_all_projects(entry: ServerEntry) -> bool:
    """Whether one process serves every project, and so belongs to none."""
    return entry.share == "user" and not any(Variable("project") in variables(t) for t in entry.templates())


def _folder(entry: ServerEntry, caller: Caller) -> Path | None:
    """The working directory: the caller's or, for a shared process, the one its callers have in common."""
    if caller.project is None or _serves_all_projects(entry):
        return next((home for home in user_homes(caller.env) if home.is_dir()), None)
    own, checkout = caller.folder, caller.project.checkout
    is_usable = own and entry.share == "none" and own.is_relative_to(checkout) and own.is_dir()
    return own if is_usable else checkout


def _granted_project(entry: ServerEntry, sandbox: Sandbox | None, project: Project | None) -> Path | None:
    """The caller's checkout, if the server may work on it."""
    if project is None or _serves_all_projects(entry):
        return None
    checkout = project.checkout
    granted = sandbox is None or any(
        checkout.is_relative_to(p.resolve()) for p in sandbox.read + sandbox.write
    )
    return checkout if granted else None
