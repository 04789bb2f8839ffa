"""Servers: add, remove, restart, logs."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from keelson_mcp.cli.connect import warn_of_codex
from keelson_mcp.cli.host_client import keelson_home, request
from keelson_mcp.cli.output import emit, note, say
from keelson_mcp.cli.trial_start import settle, still_denied
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.variables import check_variables, literal
from keelson_mcp.system.plural import count

if TYPE_CHECKING:
    from keelson_mcp.features.servers.proposals.proposed_grants import Proposal

app = typer.Typer()

Id = Annotated[str, typer.Argument(metavar="ID", help="The server's id: its tools are mcp__<id>__<tool>.")]


@app.command()
def add(
    id: Id,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="After --: its command and arguments.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="A remote server's address.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="Send a header; V may hold '${secret:NAME}'.")
    ] = None,
    transport: Annotated[
        Literal["http", "sse"] | None, typer.Option(help="sse is the older HTTP transport.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let credentials go unencrypted to another machine.")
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
    concurrency: Annotated[int | None, typer.Option(min=1, help="The most calls at one time.")] = None,
    no_sandbox: Annotated[bool, typer.Option("--no-sandbox", help="Run it unconfined.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Grant the ordinary paths that it reaches for as it starts.")
    ] = False,
) -> None:
    """Add a server to the config, and list its tools.

    It is granted the paths that it names, and a popular server gets its recipe; your own options win.
    Tokens and passwords in it go to the vault.
    Relative paths are made absolute. --env, --header, --read and --write may be repeated.
    """
    if bool(command) == bool(url):
        remedy = f"Write `keelson-mcp add {id} -- COMMAND`, or `keelson-mcp add {id} --url URL`."
        raise Refusal("bad_arguments", "A server has either a command or a URL.", remedy)
    if command and "://" in command[0]:
        raise Refusal("bad_arguments", "A URL is not a command.", f"Write `keelson-mcp add {id} --url URL`.")
    sandbox = _given(
        read=[anchored(path) for path in read or ()],
        write=[anchored(path) for path in write or ()],
        network=False if no_network else None,
    )
    if no_sandbox and sandbox:
        message = "--read, --write and --no-network describe the sandbox that --no-sandbox turns off."
        raise Refusal("bad_arguments", message, "Give one or the other.")
    entry = _given(
        command=_program(command[0], elsewhere=cwd is not None) if command else None,
        args=_arguments(command, elsewhere=cwd is not None) if command else None,
        cwd=None if cwd is None else anchored(cwd),
        share=share,
        concurrency=concurrency,
        sandbox=False if no_sandbox else sandbox,
        transport=transport,
        insecure=insecure or None,
        env=dict(map(_variable, env or ())),
        url=url and _template("--url", url),
        headers=dict(map(_header, header or ())),
    )
    entry, secrets = _without_secrets(id, entry)
    proposal = _prepare(id, entry)
    private = {key: proposal.entry[key] for key in ("env", "url", "headers") if key in proposal.entry}
    public = {key: value for key, value in proposal.entry.items() if key not in private}
    for line in proposal.notes:
        say(line)
    added = request("add_server", id=id, entry=public, secrets=secrets, **private) | {"tools": []}
    for name in secrets:
        say(f"Stored {name} in the vault. The entry has ${{secret:{name}}} in its place.")
    news = f"Added {id} to {added['config']}."
    if proposal.starts_here:
        added |= settle(request("try_servers", ids=[id]), yes=yes)[id]
    if "error" in added:
        problem = f"Added {id!r} to {added['config']}, but its tools could not be listed.\n{added['error']}"
        raise Refusal(added["code"], problem, f"To undo the addition, run `keelson-mcp remove {id}`.")
    emit(
        added | {"sandbox": public.get("sandbox", {}), "notes": proposal.notes},
        lambda: (
            _render_tools(news, added["tools"])
            if proposal.starts_here
            else say(f"{news} It works on a project: run `keelson-mcp tools` in one.")
        ),
    )
    for line in still_denied(added):
        say(line, color="yellow")
    warn_of_codex()


@app.command()
def remove(id: Id) -> None:
    """Take a server out of the config. Its data is kept."""
    removed = request("remove_server", id=id)
    kept = f" Its data is still in {removed['kept']}." if removed["kept"] else ""
    emit(removed, lambda: say(f"Removed {id}.{kept}"))


@app.command()
def restart(id: Id) -> None:
    """Stop a server's processes, and list its tools afresh."""
    restarted = request("restart_server", id=id)
    emit(restarted, lambda: _render_tools(f"Restarted {id}.", restarted["tools"]))


@app.command()
def logs(
    id: Id, lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many lines.")] = 100
) -> None:
    """Show the last lines that a server wrote to stderr."""
    log = request("server_logs", id=id, lines=lines)
    emit(log, lambda: say("\n".join(log["lines"])) if log["lines"] else note(f"{id} has logged nothing."))


def _without_secrets(id: str, entry: Json) -> tuple[Json, dict[str, str]]:
    """The entry with `${secret:…}` for each token and password in it, and those by their names."""
    from keelson_mcp.features.agents.importing.extract_secrets import Credentials

    def taken_from(names: list[str]) -> tuple[Json, dict[str, str]]:
        credentials = Credentials(id, names, os.environ)
        credentials.keep_names(entry)
        return credentials.take_from(entry), credentials.values

    return taken_from(request("secret_list")["names"]) if taken_from([])[1] else (entry, {})


def _prepare(id: str, entry: Json) -> "Proposal":
    """Complete the entry, and put the server's old data in place before it first starts."""
    from keelson_mcp.features.servers.proposals.moved_data import carry_over
    from keelson_mcp.features.servers.proposals.proposed_grants import Proposal, propose
    from keelson_mcp.settings.base import check_id
    from keelson_mcp.settings.loader import read_config

    home = keelson_home()
    try:
        check_id(id)
    except ValueError as error:
        raise Refusal("bad_arguments", f"The server was not added: {error}.") from None
    if id in read_config(home.config).servers:
        return Proposal(entry)  # The host refuses it, and nothing may be copied into the other's home.
    proposal = propose(entry, id=id, folder=Path.cwd(), env=os.environ, home=home)
    if proposal.problems:
        raise Refusal("cannot_work", "\n".join([f"{id} was not added.", *proposal.problems]))
    carry_over(proposal.copies, home)
    return proposal


def _render_tools(news: str, names: list[str]) -> None:
    say(f"{news} It has {count(len(names), 'tool')}{':' if names else '.'}")
    for name in names:
        say(f"  {name}")


def _given(**keys: object) -> Json:
    """The keys that were given. Defaults stay out of the user's file."""
    return {key: value for key, value in keys.items() if value not in (None, [], {})}


def _variable(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    if not equals:
        remedy = f"Write --env {name}=VALUE, or --env '{name}=${{env:{name}}}' to pass on the agent's own."
        raise Refusal("bad_arguments", f"--env {name} has no value.", remedy)
    return name, _template(f"--env {name}", value)


def _header(option: str) -> tuple[str, str]:
    """`Name=value`, or `Name: value` as curl and other clients take it."""
    if (found := re.fullmatch(r"\s*([\w.-]+)\s*[=:](.*)", option, re.DOTALL)) is None:
        remedy = "Write --header NAME=VALUE, such as --header 'Authorization=Bearer ${secret:NAME}'."
        raise Refusal("bad_arguments", "A --header lacks its name or its value.", remedy)
    return found[1], _template(f"--header {found[1]}", found[2].strip())


def _template(option: str, value: str) -> str:
    try:
        # The host would say the same, but its refusal quotes part of the value and is recorded.
        return check_variables(value)
    except ValueError as error:
        raise Refusal("bad_arguments", f"{option}: {error}.") from None


def anchored(path: str) -> str:
    """A path that means the same from any folder. One that starts with a variable already does."""
    if not path:
        raise Refusal("bad_arguments", "A path is empty.", "Write . for this folder.")
    if path.startswith("${"):
        return path
    return os.path.normpath(os.path.join(literal(os.getcwd()), os.path.expanduser(path)))


def _program(word: str, *, elsewhere: bool) -> str:
    if "/" not in word:
        return anchored(word) if os.path.isfile(word) and not shutil.which(word) else word
    return word if os.path.isabs(word) or (elsewhere and not os.path.exists(word)) else anchored(word)


def _arguments(command: list[str], *, elsewhere: bool) -> list[str]:
    """Of a container's paths, only those that it mounts or takes variables from are this system's."""
    from keelson_mcp.features.servers.proposals.container_args import Unreadable, is_engine, read_run
    from keelson_mcp.features.servers.proposals.inferred_grants import folder_argument

    program, *args = command
    if not is_engine(program):
        moved = folder_argument(program, args)
        return [
            _argument(word, elsewhere=elsewhere) if moved in (None, index) else word
            for index, word in enumerate(args)
        ]
    relative = {
        "volume": r"^\.\.?(/[^:]*)?(?=:)",
        "mount": r"(?:(?<=\bsrc=)|(?<=\bsource=))\.\.?(/[^,]*)?(?=,|$)",
        "env-file": r"^[^/$].*",
    }
    with suppress(Unreadable):
        for flag in read_run(args).flags:
            if flag.name in relative and not elsewhere:
                value = re.sub(relative[flag.name], lambda path: anchored(path[0]), flag.value)
                args[flag.at] = args[flag.at].removesuffix(flag.value) + value
    return args


def _argument(word: str, *, elsewhere: bool) -> str:
    """Anchor an argument that is plainly a path from here. `elsewhere`: the server has its own `cwd`.

    A bare word stays, even if a file has that name: it may be a subcommand, a module or a package.
    """
    if word.startswith("-"):
        flag, equals, value = word.partition("=")
        return flag + equals + _argument(value, elsewhere=elsewhere)
    if os.path.isabs(word):
        return word
    spelled_as_path = word.partition("/")[0] in (".", "..") and not elsewhere
    found_here = os.path.exists(word) if "/" in word else "." in word and os.path.isfile(word)
    return anchored(word) if spelled_as_path or found_here else word
