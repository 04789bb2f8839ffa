"""`memory`: review and edit what agents remember."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.exports import write_export
from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, local_time, note, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import EntryType, Standing
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(name="memory", help="Review and edit what agents remember.")

MAX_IMPORT_BYTES = 48 * 1024 * 1024
Id = Annotated[str, typer.Argument(help="An id from `memory list`.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, max=2000, help="How many to show.")]
Everywhere = Annotated[bool, typer.Option("--all", help="Include every project's memories.")]


@app.command("list")
def list_entries(
    limit: Limit = 50,
    everywhere: Everywhere = False,
    standing: Annotated[Standing | None, typer.Option(help="Only memories with this standing.")] = None,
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
                say(f"{name:<15}{', '.join(value) if isinstance(value, list) else value}")
        say("\n" + "".join(f"  | {line}\n" for line in entry["text"].split("\n")))
        if rows := [(local_time(t["time"]), t["how"], t["call"], t["actor"]) for t in entry["history"]]:
            table(("time", "what", "call", "who"), rows)

    emit(entry, render)


@app.command()
def search(query: Annotated[str, typer.Argument(help="What to search for.")], limit: Limit = 10) -> None:
    """Show what an agent in this folder would recall."""
    data = request("memory_search", query=query, limit=limit)
    emit(data, lambda: _table(data["entries"], data["note"]))


@app.command()
def add(
    text: Annotated[str, typer.Argument(help="What to remember.")],
    type: Annotated[EntryType, typer.Option(help="The kind of memory.")] = "lesson",
    user: Annotated[bool, typer.Option("--user", help="Remember it in every project.")] = False,
    section: Annotated[str, typer.Option(help="Put it in this section of the notebook.")] = "",
    promote: Annotated[bool, typer.Option("--promote", help="Make it an instruction at once.")] = False,
) -> None:
    """Add a memory. It counts as evidence, not as an instruction, until it is promoted."""
    with HostClient() as host:
        data = host.request(
            "memory_add", text=text, type=type, scope="user" if user else None, section=section
        )
        if promote:
            data.pop("note", None)
            data |= host.request("memory_judge", id=data["id"], standing="instruction")
    verb = "Already known as" if data["merged"] else "Remembered as"
    emit(data, f"{verb} {data['id']} ({data['standing']}).")


@app.command()
def promote(id: Id) -> None:
    """Make a memory an instruction. Read all of it first, with `memory show`."""
    _set_standing(id, "instruction", "is an instruction: each chat, workflow and agent that connects gets it")


@app.command()
def demote(id: Id) -> None:
    """Make a memory plain evidence again."""
    _set_standing(id, "evidence", "is evidence")


@app.command()
def restrict(id: Id) -> None:
    """Hide a memory, and its equals, from agents."""
    _set_standing(id, "restricted", "is restricted: no agent recalls it")


@app.command()
def reject(id: Id) -> None:
    """Mark a memory as wrong, so that it cannot be added again."""
    _set_standing(id, "rejected", "is rejected: no agent recalls it, even if it is written again")


@app.command()
def forget(id: Id) -> None:
    """Erase a memory. Its text is removed from the store, the indexes and the ledger's previews."""
    data = request("memory_erase", id=id)

    def render() -> None:
        say(f"Forgot {', '.join(data['forgotten'])}. Ledger previews erased: {data['erased_previews']}.")
        for key, what in (("results", "Stored results"), ("runs", "Runs"), ("turns", "Models' turns")):
            if erased := data[f"erased_{key}"]:
                say(f"{what} that held it: {erased}.")
        for other, standing in data["kept"].items():
            say(f"Kept {other} ({standing}), which has the same text. To erase it: `memory forget {other}`.")
        say("Backups, exports, servers' logs and your projects' files may still quote it.")

    emit(data, render)


@app.command()
def notebook() -> None:
    """Show the notebook and instructions as a model sees them."""
    data = request("memory_notebook")
    emit(data, data["prompt"] or "The notebook is empty. Add to it with `memory add --section`.")


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="A new file to write. Default: stdout.")] = None,
    everywhere: Everywhere = False,
) -> None:
    """Export project and user memories as JSON Lines."""
    write_export(
        _entries(everywhere), file, "entries", lambda written: f"Memories written to {file}: {written}."
    )


@app.command("import")
def import_entries(file: Annotated[Path, typer.Argument(help="JSON Lines, or - for stdin.")]) -> None:
    """Import memories from a file. Existing memories are not changed."""
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as source:
        content = source.read(MAX_IMPORT_BYTES + 1)
    if len(content) > MAX_IMPORT_BYTES:
        raise Refusal("bad_arguments", f"{file} is over {MAX_IMPORT_BYTES >> 20} MiB.", "Import it in parts.")
    try:
        lines = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        message = f"Line {number} of {file} is not UTF-8."
        raise Refusal("bad_arguments", message, "Save it as UTF-8.") from None
    data = request("memory_import", lines=lines)
    summary = "Added: {added}, of which instructions: {instructions}. Already known: {known}."
    emit(data, summary.format(**data))


@app.command()
def model() -> None:
    """Download the embedding model and index pending memories."""
    data = request("memory_model")
    emit(data, f"{data['message']} Every memory is indexed.")


def _set_standing(id: str, standing: Standing, effect: str) -> None:
    data = request("memory_judge", id=id, standing=standing)
    also = (f"So is {other} (was {was}), with the same text." for other, was in data["also"].items())
    emit(data, "\n".join([f"{data['id']} {effect}.", *also]))


def _entries(everywhere: bool) -> Iterator[Json]:
    with HostClient() as host:
        page: Json = {"after": 0}
        while (page := host.request("memory_export", everywhere=everywhere, after=page["after"]))["entries"]:
            yield from page["entries"]


def _table(entries: list[Json], footnote: str) -> None:
    def row(entry: Json) -> tuple[str, ...]:
        kind = "note" if "section" in entry else entry["type"]
        scope = Path(entry.get("project", "user").removesuffix("/.git")).name
        standing = "expired" if entry["standing"] == "evidence" and "expired" in entry else entry["standing"]
        return entry["id"], standing, kind, scope, local_time(entry["updated"]), entry["text"]

    headers = ("id", "standing", "type", "scope", "updated", "text")
    table(headers, [row(entry) for entry in entries], "No memories match.")
    if footnote:
        note(footnote)
