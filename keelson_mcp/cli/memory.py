"""`keelson-mcp memory`: review what agents remember, and decide what is believed."""

import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.exports import deliver
from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import EntryType, Standing
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(help="Review what agents remember, and decide what is believed.", rich_markup_mode=None)

MAX_IMPORT_BYTES = 48 * 1024 * 1024
Id = Annotated[str, typer.Argument(help="An id from `memory list`.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, max=2000, help="How many to show.")]
Everywhere = Annotated[bool, typer.Option("--all", help="Every project's, and not only this one's.")]


@app.command("list")
def list_entries(
    limit: Limit = 50,
    everywhere: Everywhere = False,
    standing: Annotated[Standing | None, typer.Option(help="Only those of this standing.")] = None,
) -> None:
    """List the newest memories of this project and of the user."""
    data = request("memory_list", limit=limit, everywhere=everywhere, standing=standing)
    emit(data, lambda: _table(data["entries"], "There are more: raise --limit." if data["more"] else ""))


@app.command()
def show(id: Id) -> None:
    """Show one memory, with who wrote it and who recalled it."""
    entry = request("memory_show", id=id)

    def render() -> None:
        for name, value in entry.items():
            if name not in ("text", "history"):
                say(f"{name:<12}{', '.join(value) if name == 'sources' else value}")
        say("\n" + "".join(f"  | {line}\n" for line in entry["text"].split("\n")))
        if rows := [(_local(t["time"]), t["how"], t["call"], t["actor"]) for t in entry["history"]]:
            table(("time", "what", "call", "who"), rows)

    emit(entry, render)


@app.command()
def search(query: str, limit: Limit = 10) -> None:
    """Show what an agent in this folder would recall."""
    data = request("memory_search", query=query, limit=limit)
    emit(data, lambda: _table(data["entries"], data["note"]))


@app.command()
def add(
    text: str,
    type: Annotated[EntryType, typer.Option(help="What kind of thing it is.")] = "lesson",
    user: Annotated[bool, typer.Option("--user", help="For every project, and not only this one.")] = False,
    section: Annotated[str, typer.Option(help="Put it in this section of the notebook.")] = "",
    promote: Annotated[bool, typer.Option("--promote", help="Make it an instruction at once.")] = False,
) -> None:
    """Remember something. It is evidence until it is promoted."""
    with HostClient() as link:
        data = link.request(
            "memory_add", text=text, type=type, scope="user" if user else None, section=section
        )
        if promote:
            data.pop("note", None)
            data |= link.request("memory_judge", id=data["id"], standing="instruction")
    verb = "Already known as" if data["merged"] else "Remembered as"
    emit(data, lambda: say(f"{verb} {data['id']} ({data['standing']})."))


@app.command()
def promote(id: Id) -> None:
    """Make a memory an instruction. Read all of it first, with `memory show`."""
    _judge(id, "instruction", "is an instruction: it goes into the prompt of each chat and workflow")


@app.command()
def demote(id: Id) -> None:
    """Make a memory plain evidence again."""
    _judge(id, "evidence", "is evidence")


@app.command()
def restrict(id: Id) -> None:
    """Keep a memory for yourself alone."""
    _judge(id, "restricted", "is restricted: no agent recalls it")


@app.command()
def reject(id: Id) -> None:
    """Mark a memory as wrong, so that it cannot come back."""
    _judge(id, "rejected", "is rejected: no agent recalls it, even if it is written again")


@app.command()
def forget(id: Id) -> None:
    """Erase a memory's text from the store, the indexes and the ledger's previews."""
    data = request("memory_erase", id=id)

    def render() -> None:
        say(f"Forgot {', '.join(data['forgotten'])}. Ledger previews erased: {data['erased_previews']}.")
        for key, what in (("results", "Stored results"), ("runs", "Runs"), ("turns", "Models' turns")):
            if erased := data[f"erased_{key}"]:
                say(f"{what} that held it: {erased}.")
        say("Backups, exports, servers' logs and your projects' files may still quote it.")

    emit(data, render)


@app.command()
def notebook() -> None:
    """Show the notebook and the instructions, as a model's prompt has them."""
    data = request("memory_notebook")
    emit(data, lambda: say(data["prompt"] or "The notebook is empty. Add to it with `memory add --section`."))


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="A new file to write. Default: stdout.")] = None,
    everywhere: Everywhere = False,
) -> None:
    """Write the memories of this project and of the user as JSON Lines."""
    deliver(_entries(everywhere), file, "entries", lambda written: f"Memories written to {file}: {written}.")


@app.command("import")
def import_entries(file: Annotated[Path, typer.Argument(help="JSON Lines, or - for stdin.")]) -> None:
    """Add the memories in a file. Those that are there already stay as they are."""
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
        content = source.read(MAX_IMPORT_BYTES + 1)
    if len(content) > MAX_IMPORT_BYTES:
        raise Refusal("bad_arguments", f"{file} is over {MAX_IMPORT_BYTES >> 20} MiB.", "Import it in parts.")
    try:
        lines = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise Refusal(
            "bad_arguments", f"Line {number} of {file} is not UTF-8.", "Save it as UTF-8."
        ) from None
    data = request("memory_import", lines=lines)
    told = "Added: {added}, of which instructions: {instructions}. Already known: {known}."
    emit(data, lambda: say(told.format(**data)))


@app.command()
def model() -> None:
    """Fetch the embedding model now, and index what waited for it."""
    data = request("memory_model")
    emit(data, lambda: say(f"{data['message']} Every memory is indexed."))


def _judge(id: str, standing: Standing, effect: str) -> None:
    data = request("memory_judge", id=id, standing=standing)
    emit(data, lambda: say(f"{data['id']} {effect}."))


def _entries(everywhere: bool) -> Iterator[Json]:
    with HostClient() as link:
        page: Json = {"after": 0}
        while (page := link.request("memory_export", everywhere=everywhere, after=page["after"]))["entries"]:
            yield from page["entries"]


def _table(entries: list[Json], remark: str) -> None:
    def row(entry: Json) -> tuple[str, ...]:
        kind = "note" if "section" in entry else entry["type"]
        scope = Path(entry.get("project", "user").removesuffix("/.git")).name
        return entry["id"], entry["standing"], kind, scope, _local(entry["updated"]), entry["text"]

    if entries:
        table(("id", "standing", "type", "scope", "updated", "text"), map(row, entries))
    else:
        say("No memories match.")
    if remark:
        note(remark)


def _local(time: str) -> str:
    return f"{datetime.fromisoformat(time).astimezone():%Y-%m-%d %H:%M}"
