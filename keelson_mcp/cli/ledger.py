"""`ledger`: read, verify, export and prune the record of calls."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.exports import write_export
from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, local_time, note, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.ledger.previews import formatted
from keelson_mcp.system.plural import count

app = typer.Typer(name="ledger", help="Read, verify, export and prune the record of calls.")

_TIMES = "an age such as 90m, 2h or 7d, a time today such as 14:30, or an ISO date"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@app.command("list")
def list_calls(
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=10_000, help="How many to show.")] = 20,
    tool: Annotated[str | None, typer.Option(help="A name or a pattern, such as 'mcp__git__*'.")] = None,
    actor: Annotated[str | None, typer.Option(help="A caller or a pattern, such as 'client:*'.")] = None,
    project: Annotated[Path | None, typer.Option(help="Only calls in this folder's project.")] = None,
    trace: Annotated[str | None, typer.Option(help="Only calls with this trace id.")] = None,
    status: Annotated[str | None, typer.Option(help="A status: ok, error, denied, running...")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only calls that failed, in any way.")] = False,
    since: Annotated[str | None, typer.Option(help=f"Only calls from this time on: {_TIMES}.")] = None,
    until: Annotated[str | None, typer.Option(help="Only calls that began before this time.")] = None,
    search: Annotated[str | None, typer.Option(help="Words in the first 2,000 bytes of arguments.")] = None,
    before: Annotated[int, typer.Option(min=0, help="The next page: the number that the last one gave.")] = 0,
) -> None:
    """List the newest calls and events."""
    filters = {"tool": tool, "actor": actor, "trace": trace, "status": status, "search": search}
    times = {"since": since, "until": until}
    filters |= {name: _parse_time(text).isoformat() for name, text in times.items() if text is not None}
    if project:
        from keelson_mcp.projects.detect import find_project

        filters["project"] = find_project(project).id
    given = {name: value for name, value in filters.items() if value is not None}
    data = request("ledger_list", limit=limit, failed=failed, before=before, **given)
    rows = [(c["id"], _time(c), c["status"], _duration(c), c["actor"], c["name"]) for c in data["calls"]]

    def render() -> None:
        table(("id", "time", "status", "took", "actor", "name"), rows, "No calls match.")
        if data["next"]:
            note(f"There are older ones. For the next page, add `--before {data['next']}`.")

    emit(data, render)


@app.command()
def show(id: Annotated[int, typer.Argument(min=0, help="An id from `ledger list`.")]) -> None:
    """Show one call, with its arguments and result."""
    call = request("ledger_show", id=id)

    def render() -> None:
        if faults := "; ".join(call["faults"]):
            say(f"This record does not verify: {faults}. Run `keelson-mcp ledger verify`.", color="red")
        say(call["name"], bold=True)
        facts = call | {"time": _time(call), "took": _duration(call)}
        for key in ("id", "time", "status", "took", "actor", "project", "trace", "parent"):
            if facts[key]:
                say(f"{key:<9}{facts[key]}")
        for row in call["rows"]:
            cut = ", shown in part" if row["preview"] and len(row["preview"]) < row["size"] else ""
            say(f"\n{row['kind']} (row {row['id']}, {count(row['size'], 'byte')}{cut})", bold=True)
            say("(erased)" if row["preview"] is None else formatted(row["preview"]))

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


def _parse_time(text: str) -> datetime:
    """This runs here, since the host may have been started in another time zone."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        if re.match(r"\d\d?:", text):
            clock = time.fromisoformat(text if text[2:3] == ":" else f"0{text}")
            return datetime.combine(date.today(), clock).astimezone()
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise Refusal("bad_arguments", f"{text[:80]!r} is not a time.", f"Write {_TIMES}.") from None


def _time(call: Json) -> str | None:
    return local_time(call["time"], "%Y-%m-%d %H:%M:%S") if call["time"] else None


def _duration(call: Json) -> str | None:
    ms = call["duration_ms"]
    return None if ms is None else f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"
