"""`ledger`: read, verify, export and prune the record of calls."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.exports import write_export
from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, local_time, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.system.plural import count

app = typer.Typer(name="ledger", help="Read, verify, export and prune the record of calls.")


@app.command("list")
def list_calls(
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=10_000, help="How many to show.")] = 20,
    tool: Annotated[str | None, typer.Option(help="A name or a pattern, such as 'mcp__git__*'.")] = None,
    actor: Annotated[str | None, typer.Option(help="A caller or a pattern, such as 'client:*'.")] = None,
    project: Annotated[Path | None, typer.Option(help="Only calls in this folder's project.")] = None,
    trace: Annotated[str | None, typer.Option(help="Only calls with this trace id.")] = None,
    status: Annotated[str | None, typer.Option(help="A status: ok, error, denied, running...")] = None,
) -> None:
    """List the newest calls and events."""
    filters = {"tool": tool, "actor": actor, "trace": trace, "status": status}
    if project:
        from keelson_mcp.projects.detect import find_project

        filters["project"] = find_project(project).id
    data = request("ledger_list", limit=limit, **{k: v for k, v in filters.items() if v is not None})
    rows = [(c["id"], _time(c), c["status"], _duration(c), c["actor"], c["name"]) for c in data["calls"]]
    emit(data, lambda: table(("id", "time", "status", "took", "actor", "name"), rows, "No calls match."))


@app.command()
def show(id: Annotated[int, typer.Argument(min=0, help="An id from `ledger list`.")]) -> None:
    """Show one call, with its arguments and result."""
    call = request("ledger_show", id=id)

    def render() -> None:
        say(call["name"], bold=True)
        facts = call | {"time": _time(call), "took": _duration(call)}
        for key in ("id", "time", "status", "took", "actor", "project", "trace", "parent"):
            if facts[key]:
                say(f"{key:<9}{facts[key]}")
        for row in call["rows"]:
            cut = ", shown in part" if row["preview"] and len(row["preview"]) < row["size"] else ""
            say(f"\n{row['kind']} (row {row['id']}, {count(row['size'], 'byte')}{cut})", bold=True)
            say("(erased)" if row["preview"] is None else row["preview"])

    emit(call, render)


@app.command()
def verify() -> None:
    """Check that no row was edited, removed or cut from the end."""
    data = request("ledger_verify")

    def render() -> None:
        say(f"The ledger verifies: {count(data['rows'], 'row')}.", color="green")
        if data["pruned_through"]:
            spared = f", except {data['spared']} that are their project's newest" if data["spared"] else ""
            say(f"Rows up to {data['pruned_through']} were pruned{spared}.")
        if data["erased_previews"]:
            say(f"Previews erased: {data['erased_previews']}.")

    emit(data, render)


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="A new file to write. Default: stdout.")] = None,
    after: Annotated[int, typer.Option(min=0, help="Leave out the rows up to this id.")] = 0,
) -> None:
    """Write every row, with its hashes, as JSON Lines."""
    write_export(_rows(after), file, "rows", lambda written: f"Wrote {count(written, 'row')} to {file}.")


@app.command()
def prune(
    before: Annotated[str | None, typer.Option(help="Remove rows before this id or ISO date.")] = None,
    keep: Annotated[int | None, typer.Option(min=0, help="Remove all but this many rows.")] = None,
    previews: Annotated[bool, typer.Option("--previews", help="Erase only the rows' previews.")] = False,
    accept_damage: Annotated[
        bool, typer.Option("--accept-damage", help="Prune rows that do not verify, and record that.")
    ] = False,
) -> None:
    """Remove old rows, or only their previews. What remains still verifies."""
    cutoff = int(before) if before and before.isdecimal() else before
    data = request(
        "ledger_prune", before=cutoff, keep=keep, previews_only=previews, accept_damage=accept_damage
    )
    key, verb, noun = ("erased_previews", "Erased", "preview") if previews else ("pruned", "Pruned", "row")
    emit(data, f"{verb} {count(data[key], noun)}.")


def _rows(after: int) -> Iterator[Json]:
    """Yield the rows that exist now. Fetching a page adds rows, so the first page sets the last id."""
    with HostClient() as host:
        page = host.request("ledger_export", after=after)
        end = page["end"]
        while rows := [row for row in page["rows"] if row["id"] <= end]:
            yield from rows
            if rows[-1]["id"] == end:
                return
            page = host.request("ledger_export", after=rows[-1]["id"])


def _time(call: Json) -> str | None:
    return local_time(call["time"], "%Y-%m-%d %H:%M:%S") if call["time"] else None


def _duration(call: Json) -> str | None:
    ms = call["duration_ms"]
    return None if ms is None else f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"
