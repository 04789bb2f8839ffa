"""A workflow's run at the terminal: following it, asking its approvals, and showing how it ended."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import as_json, emit, emit_error, note, plain, say
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal

_LOOKS = {
    "pending": ("·", "dim"),
    "running": ("▶", "cyan"),
    "paused": ("?", "yellow"),
    "succeeded": ("✓", "green"),
    "failed": ("✗", "red"),
    "skipped": ("-", "dim"),
    "cancelled": ("✗", "yellow"),
}
_FRAME_SECONDS = 0.2


def _has_human() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and not as_json.get()


def _ask(message: str) -> Json | None:
    """Put an approval to whoever is at the terminal. None leaves it for later."""
    say(f"\n{message.rstrip()}\n", bold=True)
    try:
        while (typed := input("Approve? [y]es, [n]o, [l]ater: ").strip().lower()) not in ("l", "later"):
            if typed in ("y", "yes", "n", "no"):
                text = input("Any text to go with it: ")
                return {"decision": "approve" if typed[0] == "y" else "reject", "text": text}
    except EOFError:
        say()
    return None


def follow(link: HostClient, id: str, *, quiet: bool = False) -> Json:
    """The whole run, once it has ended, or has paused with nobody here to answer."""
    with _outliving(id):
        while _has_human():
            seen = _watch(link, id)
            if not seen["pauses"] or not (answer := _ask(seen["pauses"][0]["message"])):
                return dict(link.request("workflow_status", id=id))
            try:
                link.request("workflow_respond", id=id, pause_id=seen["pauses"][0]["pause_id"], **answer)
            except Refusal as refusal:  # Someone else answered or cancelled meanwhile.
                note(refusal.message)
        return dict(link.request("workflow_wait", id=id, progress=not (quiet or as_json.get())))


@contextmanager
def _outliving(id: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        remedy = f"`keelson-mcp workflow status {id}` shows it, and `workflow cancel {id}` stops it."
        raise Refusal("interrupted", f"The run {id} goes on.", remedy) from None
    except Refusal as refusal:
        if refusal.code != "host_gone":
            raise
        remedy = f"`keelson-mcp workflow status {id}` shows how far it got."
        raise Refusal(refusal.code, f"The host stopped during the run {id}.", remedy) from None


def _watch(link: HostClient, id: str) -> Json:
    """Draw the nodes in place until the run ends or asks."""
    from rich.live import Live
    from rich.text import Text

    after, said = 0, dict[str, str]()
    with Live(auto_refresh=False, transient=True) as live:
        while True:
            seen: Json = link.request("workflow_glance", id=id, after=after, seconds=_FRAME_SECONDS)
            if seen["status"] != "running" or seen["pauses"]:
                return seen
            after, said = seen["after"], said | seen["said"]
            nodes, room = seen["nodes"], max(live.console.height - 2, 1)
            first = next((at for at, node in enumerate(nodes) if node["status"] == "running"), 0)
            first = max(min(first - room // 4, len(nodes) - room), 0)
            lines = [
                Text(plain(line), _LOOKS[node["status"]][1])
                for node, line in _lines(nodes[first : first + room], said)
            ]
            heading = Text(plain(f"{seen['workflow']}, run {id}"), "bold")
            live.update(Text("\n", no_wrap=True, overflow="ellipsis").join([heading, *lines]), refresh=True)


def _lines(nodes: list[Json], said: dict[str, str]) -> Iterator[tuple[Json, str]]:
    width = max(len(node["id"]) for node in nodes)
    for node in nodes:
        state, started = node["status"], node["started"]
        timed = started and (node["ended"] or state == "running")
        took = f"{(node['ended'] or time.time()) - started:.1f} s" if timed else ""
        latest = said.get(node["id"], "") if state == "running" else ""
        yield node, f"{_LOOKS[state][0]} {node['id']:{width}}  {state:9}  {took:>8}  {latest}".rstrip()


def show(run: Json) -> None:
    id = run["id"]
    say(f"{run['workflow']}, run {id}: {run['status']}", bold=True)
    for node, line in _lines(run["nodes"], {}):
        say(line, color=color if (color := _LOOKS[node["status"]][1]) != "dim" else None)
    for node in run["nodes"]:
        if node["status"] == "failed":
            say(f"\n{node['id']} failed:", bold=True)
            say("\n".join(filter(None, [node["output"].rstrip(), node["error"]])))
    if run["status"] == "succeeded" and (result := run["result"]):
        say(f"\n{result.rstrip() if isinstance(result, str) else to_text(result, indent=2)}")
    for text in (*(f"warning: {warning}" for warning in run["warnings"]), *run["notes"]):
        note(text)
    for pause in run["pauses"]:
        which = f" --node {pause['node']}" if len(run["pauses"]) > 1 else ""
        say(f"\n{pause['message'].rstrip()}\n")
        say(f"Answer with `keelson-mcp workflow respond {id}{which} --approve`, or `--reject`.")


def conclude(run: Json) -> None:
    if run["status"] not in ("failed", "cancelled"):
        emit(run, lambda: show(run))
        return
    show(run)
    emit_error(f"run_{run['status']}", _why_stopped(run), run)
    raise typer.Exit(1)


def report_on(run: Json) -> None:
    show(run)
    if run["status"] in ("failed", "cancelled"):
        say(f"\n{_why_stopped(run)}")


def _why_stopped(run: Json) -> str:
    ending = "failed" if run["status"] == "failed" else "was cancelled"
    why = f"The run {ending}. {run['error'] or ''}".strip()
    resume = f"`keelson-mcp workflow resume {run['id']}`"
    return why if resume in why else f"{why}\n{resume} runs what has not succeeded."
