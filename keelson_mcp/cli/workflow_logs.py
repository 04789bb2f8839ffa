"""`workflow logs`: prints what a run's nodes printed."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import as_json, emit, note, plain, say
from keelson_mcp.contract.json import Json
from keelson_mcp.features.workflows.api.log_pages import heading
from keelson_mcp.system.terminal_text import COLOUR, without_escapes


def logs(
    id: Annotated[str, typer.Argument(help="The run's id, or a prefix of it.")],
    node: Annotated[str | None, typer.Argument(help="Only this node, or one item: `NODE[3]`.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends or pauses.")] = False,
) -> None:
    """Show the stdout and stderr of every attempt at a run's nodes."""
    with HostClient() as host:
        parts = _fetch(host, id, node or "", follow)
        if as_json.get():
            emit({"logs": _joined(parts)}, "")
        else:
            _show(parts)


def _fetch(host: HostClient, id: str, node: str, follow: bool) -> Iterator[Json]:
    positions, wait = dict[str, int](), False
    while True:
        page = host.request("workflow_logs", id=id, node=node, positions=positions, wait=wait)
        yield from page["logs"]
        positions, wait = page["positions"], not page["more"]
        if not (page["more"] or (follow and page["running"])):
            return


def _joined(parts: Iterable[Json]) -> list[Json]:
    whole: dict[int, Json] = {}
    for part in parts:
        number = part.pop("number")
        whole[number] = part | {"text": whole.get(number, {}).get("text", "") + part["text"]}
    return list(whole.values())


def _show(parts: Iterable[Json]) -> None:
    shown, line_open = None, False
    for part in parts:
        if shown != (current := (part["number"], part["status"])):
            say("\n" * (line_open + (shown is not None)) + heading(part), bold=True)
            shown, line_open = current, False
        if text := _printable(part["text"]):
            print(text, end="", flush=True)
            line_open = not without_escapes(text).endswith("\n")
    if line_open:
        say()
    if shown is None:
        note("There are no logs: nothing has run yet, or it ran in a version that kept none.")


def _printable(text: str) -> str:
    """A terminal gets the colours, but no other control. A redrawn line becomes several lines."""
    text = re.sub(r"\r+\n?", "\n", text)
    if not (sys.stdout.isatty() and COLOUR.search(text)):
        return plain(without_escapes(text))
    pieces = (each if COLOUR.fullmatch(each) else plain(without_escapes(each)) for each in COLOUR.split(text))
    return "".join(pieces) + "\x1b[0m"
