"""`search`, and the part of `add --registry` that gets a server's entry from the MCP registry."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from keelson_mcp.cli.host_client import keelson_home, request
from keelson_mcp.cli.output import emit, note, plain, say, table
from keelson_mcp.cli.terminal import read_secret
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

if TYPE_CHECKING:
    from keelson_mcp.features.servers.mcp_registry.client import RegistryClient
    from keelson_mcp.features.servers.mcp_registry.server_json import Input


def search(
    text: Annotated[str, typer.Argument(help="A part of the server's name.")],
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="The most servers to show.")] = 30,
) -> None:
    """Find servers in the MCP registry. Add one with `add --registry NAME`."""
    import asyncio

    found = asyncio.run(_client().search(text, limit))
    rows = [
        each.server.model_dump(include={"name", "version", "description"})
        | {"via": each.server.kinds, "status": each.status}
        for each in found.servers
    ]

    def render() -> None:
        cells = [(row["name"], row["version"], ", ".join(row["via"]), _about(row)) for row in rows]
        table(["name", "version", "via", "description"], cells, f"No server's name contains {text!r}.")
        if found.more:
            say("There are more. Narrow the search, or raise --limit.")
        if found.unreadable:
            note(f"Left out {count(found.unreadable, 'faulty record')}.")

    emit({"servers": rows, "more": found.more, "unreadable": found.unreadable}, render)


def _about(row: Json) -> str:
    return str(row["description"]) if row["status"] == "active" else f"({row['status']}) {row['description']}"


def _client() -> "RegistryClient":
    from keelson_mcp.features.servers.mcp_registry.client import RegistryClient
    from keelson_mcp.settings.loader import read_config

    return RegistryClient(read_config(keelson_home().config).registry.url, os.environ)


def default_id(name: str) -> str:
    """The last part of a registry name that says more than "MCP server"."""
    from keelson_mcp.features.agents.importing.plan import valid_id

    namespace, _, own = name.partition("@")[0].partition("/")
    is_generic = re.fullmatch(r"(mcp|server|[-_.])*", own, re.I)
    return valid_id(namespace.rpartition(".")[2] if is_generic else own)


def fetch_entry(
    name: str, id: str, via: str | None, values: dict[str, str], own: Json
) -> tuple[Json, dict[str, str]]:
    """Return the entry of a registry's server and its secrets, after asking for what it requires.

    `own` has the keys from the other options. A variable or header there answers the input of that name.
    """
    import asyncio

    from keelson_mcp.features.servers.mcp_registry.entry import build, choose
    from keelson_mcp.features.servers.mcp_registry.inputs import Inputs

    client = _client()
    published = asyncio.run(client.server(name))
    server = published.server
    source = choose(server, via)
    note(_one_line(f"{server.name} {server.version}: {server.description}"))
    if published.status != "active":
        note(_one_line(f"warning: The registry marks it as {published.status}."))
    given = own.get("env", {}) | own.get("headers", {}) | values
    inputs = Inputs(id, given, _ask, request("secret_list")["names"])
    entry = build(source, inputs, is_official=client.is_official)
    if unknown := sorted(values.keys() - inputs.names):
        remedy = f"It has: {', '.join(sorted(inputs.names)) or 'none'}."
        raise Refusal("bad_arguments", f"{server.name} has no input {unknown[0]}.", remedy)
    if inputs.missing:
        lines = [f"  {_one_line(_describe(*pair))}" for pair in inputs.missing.items()]
        remedy = "Give each as --set NAME=VALUE, or as --set 'NAME=${secret:NAME}' from the vault."
        raise Refusal("bad_arguments", "\n".join([f"{server.name} needs:", *lines, remedy]))
    for pair in inputs.unset.items():
        note(_one_line(f"Optional, with --set: {_describe(*pair)}"))
    for key in own.keys() & {"env", "headers"}:
        entry[key] = entry.get(key, {}) | {k: v for k, v in own[key].items() if k not in inputs.names}
    return {key: value for key, value in (own | entry).items() if value != {}}, inputs.secrets


def _one_line(text: str) -> str:
    """A line break in the registry's text must not look like a line of ours."""
    return plain(text).replace("\n", "\\n")


def _describe(name: str, input: "Input") -> str:
    hints = [input.description, " | ".join(input.choices), input.default and f"default {input.default}"]
    about = "; ".join(filter(None, hints))
    return f"{name} ({about})" if about else name


def _ask(name: str, input: "Input") -> str:
    if not sys.stdin.isatty():
        return ""
    question = _one_line(_describe(name, input))
    if input.is_secret:
        return read_secret(question).decode(errors="surrogateescape").strip()
    print(f"Value for {question}: ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()


def show_entry(entry: Json, notes: list[str]) -> None:
    """Show what is about to run or be contacted, even under `--json`."""
    for label, text in _details(entry, notes):
        note(_one_line(f"  {label:<8}{text}"))


def _details(entry: Json, notes: list[str]) -> Iterator[tuple[str, str]]:
    if "command" in entry:
        yield "runs", shlex.join([entry["command"], *entry.get("args", [])])
    else:
        yield "url", entry["url"]
    yield from (("env", f"{name}={value}") for name, value in entry.get("env", {}).items())
    yield from (("header", f"{name}: {value}") for name, value in entry.get("headers", {}).items())
    yield from (("note", text) for text in notes)
