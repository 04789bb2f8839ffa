"""The `grant` command, which widens or narrows a server's sandbox."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.local.sandbox_settings import (
    NETWORK,
    project_key,
    save,
    variables_for,
    with_project_grants,
)
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.default_paths import protected_places
from keelson_mcp.guardian.profile import within
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import ProjectGrants, ServerSandboxSettings
from keelson_mcp.settings.loader import Settings
from keelson_mcp.settings.network_rules import parse_host
from keelson_mcp.settings.variables import variables
from keelson_mcp.tools.config_variables import ConfigVariables


def declare(rib: Rib, core: Core, servers: Servers) -> None:
    @rib.tool(operator_only=True)
    async def grant(
        ctx: RibContext,
        id: str,
        read: list[str],
        write: list[str],
        network: list[str],
        unix_sockets: bool = False,
        revoke: bool = False,
        create: bool = False,
        to_be_made: bool = False,
        decline: bool = False,
        project: str | None = None,
    ) -> Json:
        """Change what a server's sandbox allows. Its next call starts it under the new one.

        A missing path to write is made with `create`, and left for the server to make with `to_be_made`.
        """
        async with servers.shared.sandbox_edits:
            old = _sandbox_of(id, core.settings)
            values = variables_for(id, ctx.caller, core.home)
            if project:
                values = replace(values, project=find_project(Path(project)))
            try:
                if decline:
                    named = [*read, *write, *[NETWORK] * bool(network or unix_sockets)]
                    new = old.model_copy(update={"declined": _paths(old.declined, named, revoke, values)})
                else:
                    new = _with_paths(
                        old, {"read": read, "write": write}, revoke, bool(project), values, core
                    )
                    switches = {"network": _network(old.network, network, revoke, id)}
                    switches["unix_sockets"] = not revoke if unix_sockets else old.unix_sockets
                    new = ServerSandboxSettings.model_validate(dict(new) | switches)
            except ValueError as error:
                raise Refusal("bad_arguments", f"Nothing was changed: {error}.") from None
            if not (revoke or decline):
                await _check(core, values, new, old, write if create or to_be_made else [], create)
            await save(core.settings, id, old, new)
        waiting = servers.get(id).permissions.waiting(ctx.caller)
        return {"id": id, "changed": new != old, "sandbox": new.model_dump(), "denied": waiting}


def _with_paths(
    old: ServerSandboxSettings,
    named: dict[str, list[str]],
    revoke: bool,
    one_project: bool,
    values: ConfigVariables,
    core: Core,
) -> ServerSandboxSettings:
    """A path that is a credential file or folder goes under the keys for those."""
    launch = Launch((), None, {}, values.private_home, None, values.env)
    credentials = [p.path for p in protected_places(launch, core.home) if p.credential]
    here = old.projects.get(project_key(values.project)) if values.project else None
    changes: dict[str, list[str]] = {}
    for access, templates in named.items():
        for template in templates:
            real = os.path.realpath(values.path(template)) if _is_fixed(template) else ""
            is_credential = any(within(real, place) for place in credentials)
            key = f"{access}_credentials" if is_credential else access
            if one_project and not is_credential and values.project:
                here = here or ProjectGrants()
                here = here.model_copy(update={key: _paths(getattr(here, key), [template], revoke, values)})
                old = with_project_grants(old, values.project, here)
            else:
                changes[key] = _paths(changes.get(key, getattr(old, key)), [template], revoke, values)
    granted = {_normalized(template, values) for templates in named.values() for template in templates}
    changes["declined"] = [
        path for path in old.declined if revoke or _normalized(path, values) not in granted
    ]
    return old.model_copy(update=changes)


def _sandbox_of(id: str, settings: Settings) -> ServerSandboxSettings:
    settings.reload_or_refuse()
    if (entry := settings.config.servers.get(id)) is None:
        remedy = nearest(id, settings.config.servers) or (
            "For a project's own server, edit its .keelson/config.toml and run `keelson-mcp trust`."
        )
        raise Refusal("unknown_server", f"{settings.home.config} has no server {id[:100]!r}.", remedy)
    if entry.url:
        raise Refusal("no_sandbox", f"{id} is a remote server, so it has no sandbox here.")
    if entry.sandbox is None:
        remedy = f"To confine it, remove `sandbox = false` from [servers.{id}] in {settings.home.config}."
        raise Refusal("no_sandbox", f"{id} runs unconfined.", remedy)
    return entry.sandbox


def _is_fixed(template: str) -> bool:
    """Whether a grant names the same path in every project."""
    return template.startswith(("/", "~")) and not any(variables(template))


def _normalized(template: str, values: ConfigVariables) -> str:
    """`~/notes` and its full path are one grant. `${project}` and today's checkout are not."""
    return os.path.normpath(values.path(template) if _is_fixed(template) else template)


def _paths(current: list[str], named: Sequence[str], revoke: bool, values: ConfigVariables) -> list[str]:
    paths = list(current)
    for template in named:
        others = [path for path in paths if _normalized(path, values) != _normalized(template, values)]
        if revoke and others == paths:
            raise _not_granted(values.id, template, current)
        paths = others if revoke else paths if others != paths else [*paths, template.rstrip("/") or "/"]
    return paths


def _network(current: bool | list[str], named: Sequence[str], revoke: bool, id: str) -> bool | list[str]:
    if not named or "all" in named:
        return not revoke if named else current
    wanted = list(dict.fromkeys(str(parse_host(host)) for host in named))
    if current is True:
        remedy = f"To hold it to a list, first run `keelson-mcp grant {id} --revoke --network all`."
        raise Refusal("bad_arguments", f"{id} has the whole network.", remedy)
    hosts = {str(parse_host(host)): host for host in current or []}
    if not revoke:
        return [*hosts.values(), *(host for host in wanted if host not in hosts)]
    if absent := [host for host in wanted if host not in hosts]:
        raise _not_granted(id, absent[0], list(hosts))
    return [spelled for host, spelled in hosts.items() if host not in wanted] or False


def _not_granted(id: str, what: str, current: Sequence[str]) -> Refusal:
    remedy = f"Of that kind it has {', '.join(current) or 'none'}."
    return Refusal("unknown_grant", f"{id} has no such grant of {what}.", remedy)


async def _check(
    core: Core,
    values: ConfigVariables,
    new: ServerSandboxSettings,
    old: ServerSandboxSettings,
    may_be_missing: Sequence[str],
    create: bool,
) -> None:
    """Check the new grants against the guardian's rules. Nothing is created until they have passed."""

    def resolve(key: str) -> tuple[Path, ...]:
        templates, earlier = (
            [path for table in (each, *each.projects.values()) for path in getattr(table, key, [])]
            for each in (new, old)
        )
        # Earlier grants matter for the links in them. One that depends on the caller cannot be checked here.
        return (
            *(path for path in map(values.path, filter(_is_fixed, earlier)) if os.path.exists(path)),
            *(values.path(template) for template in templates if template not in earlier),
        )

    network = tuple(new.network) if isinstance(new.network, list) else new.network
    sandbox = Sandbox(
        resolve("read"),
        resolve("write"),
        network,
        read_credentials=resolve("read_credentials"),
        write_credentials=resolve("write_credentials"),
    )
    launch = Launch((values.id,), None, {}, values.private_home, sandbox, values.env)
    missing = {values.path(template): template.endswith("/") for template in may_be_missing}
    await core.guardian.vet(launch, to_be_made=list(missing))
    if create or not (await core.guardian.kernel()).listener:  # Landlock's rules need the path to exist.
        await asyncio.to_thread(_create, missing)


def _create(missing: dict[Path, bool]) -> None:
    for path, is_folder in missing.items():
        try:
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise Refusal("missing_grant", f"{path} cannot be created: {error.strerror}.") from None
