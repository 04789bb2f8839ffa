"""`add`: build a server's config entry from the options, add it, and start the server once."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keelson_mcp.cli import mcp_registry
from keelson_mcp.cli.connect import warn_of_codex
from keelson_mcp.cli.host_client import keelson_home, request
from keelson_mcp.cli.output import emit, say
from keelson_mcp.cli.servers import describe_tools
from keelson_mcp.cli.terminal import confirm
from keelson_mcp.cli.trial_start import grant_and_retry, still_denied
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.variables import check_variables, literal

if TYPE_CHECKING:
    from keelson_mcp.features.servers.proposals.proposed_grants import Proposal


def add(
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="The server's id. Its tools are mcp__<id>__<tool>.")
    ] = None,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="Its command and arguments, after --.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="A remote server's address.")
    ] = None,
    registry: Annotated[
        str | None,
        typer.Option(metavar="NAME[@VERSION]", help="Take it from the MCP registry. ID is optional."),
    ] = None,
    via: Annotated[
        Literal["npm", "pypi", "oci", "remote"] | None,
        typer.Option(help="Which of the registry's forms to use."),
    ] = None,
    values: Annotated[
        list[str] | None, typer.Option("--set", metavar="K=V", help="Give an input that the registry names.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="Send a header; V may hold '${secret:NAME}'.")
    ] = None,
    transport: Annotated[
        Literal["http", "sse"] | None, typer.Option(help="sse is the older HTTP transport.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow sending credentials to another machine unencrypted.")
    ] = False,
    env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="Set a variable; V may be '${secret:NAME}'.")
    ] = None,
    read: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Let it read this.")] = None,
    write: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Let it write this, such as '${project}'.")
    ] = None,
    no_network: Annotated[bool, typer.Option("--no-network", help="Deny it the network.")] = False,
    cwd: Annotated[str | None, typer.Option(metavar="PATH", help="The folder that it runs in.")] = None,
    share: Annotated[
        Literal["none", "project", "user"] | None, typer.Option(help="Which clients share a process.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="The maximum number of calls at once.")
    ] = None,
    no_sandbox: Annotated[bool, typer.Option("--no-sandbox", help="Run it unconfined.")] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes", "-y", help="Accept the registry's command, and grant the paths needed at startup."
        ),
    ] = False,
) -> None:
    """Add a server to the config and list its tools.

    The sandbox allows the paths that the command names, and a well-known server gets preset grants. Your own
    options take priority. Tokens and passwords are moved to the vault, and relative paths are made absolute.
    --env, --header, --read and --write are repeatable.
    """
    from keelson_mcp.features.servers.proposals.moved_data import carry_over

    id = id or (mcp_registry.default_id(registry) if registry else None)
    if id is None or sum(map(bool, (command, url, registry))) != 1:
        remedy = f"Write `keelson-mcp add {id or 'ID'}` with `-- COMMAND`, `--url URL` or `--registry NAME`."
        raise Refusal("bad_arguments", "A server has an id, and either a command or a URL.", remedy)
    if (via or values) and not registry:
        raise Refusal("bad_arguments", "--via and --set go with --registry.")
    if command and "://" in command[0]:
        raise Refusal("bad_arguments", "A URL is not a command.", f"Write `keelson-mcp add {id} --url URL`.")
    sandbox = _given(
        read=[absolute_path(path) for path in read or ()],
        write=[absolute_path(path) for path in write or ()],
        network=False if no_network else None,
    )
    if no_sandbox and sandbox:
        message = "--read, --write and --no-network describe the sandbox that --no-sandbox turns off."
        raise Refusal("bad_arguments", message, "Give one or the other.")
    entry = _given(
        command=_program(command[0], has_cwd=cwd is not None) if command else None,
        args=_arguments(command, has_cwd=cwd is not None) if command else None,
        cwd=None if cwd is None else absolute_path(cwd),
        share=share,
        concurrency=concurrency,
        sandbox=False if no_sandbox else sandbox,
        transport=transport,
        insecure=insecure or None,
        env=dict(map(_variable, env or ())),
        url=url and _template("--url", url),
        headers=dict(map(_header, header or ())),
    )
    _check_id(id)
    answers: dict[str, str] = {}
    if registry:
        entry, answers = mcp_registry.fetch_entry(registry, id, via, dict(map(_input, values or ())), entry)
    entry, secrets = _without_secrets(id, entry, answers)
    proposal = _propose(id, entry)
    if registry:
        mcp_registry.show_entry(proposal.entry, proposal.notes)
        if not yes:
            remedy = "To accept it, run the command again with --yes."
            confirm(f"Add it as {id}, and start it?", undone="Nothing was added", remedy=remedy)
    carry_over(proposal.copies, keelson_home())
    private = {key: proposal.entry[key] for key in ("env", "url", "headers") if key in proposal.entry}
    public = {key: value for key, value in proposal.entry.items() if key not in private}
    for line in () if registry else proposal.notes:
        say(line)
    added = request("add_server", id=id, entry=public, secrets=secrets, **private) | {"tools": []}
    for name in secrets:
        say(f"Stored {name} in the vault. The entry has ${{secret:{name}}} in its place.")
    if proposal.starts_here:
        added |= grant_and_retry(request("try_servers", ids=[id]), yes=yes)[id]
    if "error" in added:
        problem = f"Added {id!r} to {added['config']}, but its tools could not be listed.\n{added['error']}"
        raise Refusal(added["code"], problem, f"To undo the addition, run `keelson-mcp remove {id}`.")
    needs_project = "It works on a project: run `keelson-mcp tools` in one."
    tools = describe_tools(added["tools"]) if proposal.starts_here else needs_project
    result = added | {"sandbox": public.get("sandbox", {}), "notes": proposal.notes}
    emit(result, f"Added {id} to {added['config']}. {tools}")
    for line in still_denied(added):
        say(line, color="yellow")
    warn_of_codex()


def _without_secrets(id: str, entry: Json, known: dict[str, str]) -> tuple[Json, dict[str, str]]:
    """Replace each token and password with `${secret:…}`. Return the entry, and the secrets by name."""
    from keelson_mcp.features.agents.importing.extract_secrets import SecretExtractor

    def extract(names: list[str]) -> tuple[Json, dict[str, str]]:
        extractor = SecretExtractor(id, names, os.environ, values=dict(known))
        extractor.keep_names(entry)
        return extractor.extract(entry), extractor.values

    return extract(request("secret_list")["names"]) if extract([])[1] else (entry, {})


def _check_id(id: str) -> None:
    """Refuse early, before the user is asked anything or data is copied to the server's home."""
    from keelson_mcp.settings.base import check_id
    from keelson_mcp.settings.editing import require_unused_id

    try:
        check_id(id)
    except ValueError as error:
        raise Refusal("bad_arguments", f"The server was not added: {error}.") from None
    require_unused_id(keelson_home().config, id)


def _propose(id: str, entry: Json) -> "Proposal":
    from keelson_mcp.features.servers.proposals.proposed_grants import propose

    proposal = propose(entry, id=id, folder=Path.cwd(), env=os.environ, home=keelson_home())
    if proposal.problems:
        raise Refusal("cannot_work", "\n".join([f"{id} was not added.", *proposal.problems]))
    return proposal


def _given(**keys: object) -> Json:
    """Keep only the options that were given, so that defaults stay out of the user's config."""
    return {key: value for key, value in keys.items() if value not in (None, [], {})}


def _variable(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    if not equals:
        remedy = f"Write --env {name}=VALUE, or --env '{name}=${{env:{name}}}' to pass on the agent's own."
        raise Refusal("bad_arguments", f"--env {name} has no value.", remedy)
    return name, _template(f"--env {name}", value)


def _input(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    if not equals:
        raise Refusal("bad_arguments", "A --set has no value.", "Write --set NAME=VALUE.")
    return name.lstrip("-"), _template(f"--set {name}", value)


def _header(option: str) -> tuple[str, str]:
    """`Name=value`, or `Name: value` as curl and other clients take it."""
    if (found := re.fullmatch(r"\s*([\w.-]+)\s*[=:](.*)", option, re.DOTALL)) is None:
        remedy = "Write --header NAME=VALUE, such as --header 'Authorization=Bearer ${secret:NAME}'."
        raise Refusal("bad_arguments", "A --header lacks its name or its value.", remedy)
    return found[1], _template(f"--header {found[1]}", found[2].strip())


def _template(option: str, value: str) -> str:
    try:
        # The host checks this too, but its refusal would put part of the value in the ledger.
        return check_variables(value)
    except ValueError as error:
        raise Refusal("bad_arguments", f"{option}: {error}.") from None


def absolute_path(path: str) -> str:
    """Make a path absolute. A path that starts with a variable is left alone."""
    if not path:
        raise Refusal("bad_arguments", "A path is empty.", "Write . for this folder.")
    if path.startswith("${"):
        return path
    return os.path.normpath(os.path.join(literal(os.getcwd()), os.path.expanduser(path)))


def _program(word: str, *, has_cwd: bool) -> str:
    if "/" not in word:
        return absolute_path(word) if os.path.isfile(word) and not shutil.which(word) else word
    return word if os.path.isabs(word) or (has_cwd and not os.path.exists(word)) else absolute_path(word)


def _arguments(command: list[str], *, has_cwd: bool) -> list[str]:
    """Make path arguments absolute. For a container, only mounts and env files are paths on this machine."""
    from keelson_mcp.features.servers.proposals.container_args import Unreadable, is_engine, read_run
    from keelson_mcp.features.servers.proposals.inferred_grants import folder_argument

    program, *args = command
    if not is_engine(program):
        moved = folder_argument(program, args)
        return [
            _argument(word, has_cwd=has_cwd) if moved in (None, index) else word
            for index, word in enumerate(args)
        ]
    relative = {
        "volume": r"^\.\.?(/[^:]*)?(?=:)",
        "mount": r"(?:(?<=\bsrc=)|(?<=\bsource=))\.\.?(/[^,]*)?(?=,|$)",
        "env-file": r"^[^/$].*",
    }
    with suppress(Unreadable):
        for flag in read_run(args).flags:
            if flag.name in relative and not has_cwd:
                value = re.sub(relative[flag.name], lambda path: absolute_path(path[0]), flag.value)
                args[flag.at] = args[flag.at].removesuffix(flag.value) + value
    return args


def _argument(word: str, *, has_cwd: bool) -> str:
    """Make an argument absolute if it is clearly a relative path.

    A bare word is left alone even if a file has that name, because it may be a subcommand, a module or a
    package. `has_cwd` means that the server runs in its own folder.
    """
    if word.startswith("-"):
        flag, equals, value = word.partition("=")
        return flag + equals + _argument(value, has_cwd=has_cwd)
    if os.path.isabs(word):
        return word
    spelled_as_path = word.partition("/")[0] in (".", "..") and not has_cwd
    found_here = os.path.exists(word) if "/" in word else "." in word and os.path.isfile(word)
    return absolute_path(word) if spelled_as_path or found_here else word
