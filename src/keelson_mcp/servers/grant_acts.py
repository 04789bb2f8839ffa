"""The operator's act of widening or narrowing a server's sandbox."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.servers.targets import Targets
from keelson_mcp.settings.hosts import parse_host
from keelson_mcp.settings.loader import Settings
from keelson_mcp.settings.section import SandboxSettings
from keelson_mcp.settings.variables import variables
from keelson_mcp.tools.values import Values


def declare(rib: Rib, targets: Targets) -> None:
    settings, one_at_a_time = targets.settings, asyncio.Lock()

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
    ) -> Json:
        """Change what a server's sandbox allows. Its next call starts it under the new one."""
        from keelson_mcp.settings.editing import put_all

        async with one_at_a_time:
            old = _sandbox_of(id, settings)
            values = targets.values(id, ctx.caller)
            try:
                new = SandboxSettings(
                    read=_paths(old.read, read, revoke, values),
                    write=_paths(old.write, write, revoke, values),
                    network=_network(old.network, network, revoke, id),
                    unix_sockets=not revoke if unix_sockets else old.unix_sockets,
                )
            except ValueError as error:
                raise Refusal("bad_arguments", f"Nothing was changed: {error}.") from None
            if not revoke:
                await _vet(targets, values, new, old, write if create else [])
            kept = new.model_dump(exclude_defaults=True)
            edits = [
                (("servers", id, "sandbox", key), kept.get(key))
                for key, value in new
                if value != getattr(old, key)
            ]
            await asyncio.to_thread(put_all, settings.home.config, edits)
            settings.reload()
        return {"id": id, "changed": new != old, "sandbox": new.model_dump()}


def _sandbox_of(id: str, settings: Settings) -> SandboxSettings:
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


def _paths(held: list[str], named: Sequence[str], revoke: bool, values: Values) -> list[str]:
    def meaning(template: str) -> str:
        """`~/notes` and its full path are one grant. `${project}` and today's checkout are not."""
        return os.path.normpath(values.path(template) if _is_fixed(template) else template)

    paths = list(held)
    for template in named:
        others = [path for path in paths if meaning(path) != meaning(template)]
        if revoke and others == paths:
            raise _not_granted(values.id, template, held)
        paths = others if revoke else paths if others != paths else [*paths, template.rstrip("/") or "/"]
    return paths


def _network(held: bool | list[str], named: Sequence[str], revoke: bool, id: str) -> bool | list[str]:
    if not named or "all" in named:
        return not revoke if named else held
    wanted = list(dict.fromkeys(str(parse_host(host)) for host in named))
    if held is True:
        remedy = f"To hold it to a list, first run `keelson-mcp grant {id} --revoke --network all`."
        raise Refusal("bad_arguments", f"{id} has the whole network.", remedy)
    hosts = {str(parse_host(host)): host for host in held or []}
    if not revoke:
        return [*hosts.values(), *(host for host in wanted if host not in hosts)]
    if absent := [host for host in wanted if host not in hosts]:
        raise _not_granted(id, absent[0], list(hosts))
    return [spelled for host, spelled in hosts.items() if host not in wanted] or False


def _not_granted(id: str, what: str, held: Sequence[str]) -> Refusal:
    remedy = f"Of that kind it has {', '.join(held) or 'none'}."
    return Refusal("unknown_grant", f"{id} has no such grant of {what}.", remedy)


async def _vet(
    targets: Targets, values: Values, new: SandboxSettings, old: SandboxSettings, create: Sequence[str]
) -> None:
    """Hold the new grants to the guardian's rules. Nothing is created until they have passed."""

    def resolve(templates: list[str], earlier: list[str]) -> tuple[Path, ...]:
        # Earlier grants matter for the links in them. One that depends on the caller cannot be judged here.
        return (
            *(path for path in map(values.path, filter(_is_fixed, earlier)) if os.path.exists(path)),
            *(values.path(template) for template in templates if template not in earlier),
        )

    network = tuple(new.network) if isinstance(new.network, list) else new.network
    sandbox = Sandbox(resolve(new.read, old.read), resolve(new.write, old.write), network)
    launch = Launch((values.id,), None, {}, values.private_home, sandbox, values.env)
    missing = {values.path(template): template.endswith("/") for template in create}
    await targets.guardian.vet(launch, to_be_made=list(missing))
    await asyncio.to_thread(_create, missing)


def _create(missing: dict[Path, bool]) -> None:
    for path, is_folder in missing.items():
        try:
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise Refusal("missing_grant", f"{path} cannot be created: {error.strerror}.") from None
