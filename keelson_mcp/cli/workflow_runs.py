"""Follows a workflow run in the terminal: shows its progress, asks its approvals, and prints the result."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import as_json, emit, emit_error, note, plain, say
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal

_STYLES = {
    "pending": ("·", "dim"),
    "running": ("▶", "cyan"),
    "paused": ("?", "yellow"),
    "succeeded": ("✓", "green"),
    "failed": ("✗", "red"),
    "skipped": ("-", "dim"),
    "cancelled": ("✗", "yellow"),
}
_FRAME_SECONDS = 0.2


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and not as_json.get()


def _ask(message: str) -> Json | None:
    """Ask the user for an approval. Return None if they leave it for later."""
    say(f"\n{message.rstrip()}\n", bold=True)
    try:
        while (typed := input("Approve? [y]es, [n]o, [l]ater: ").strip().lower()) not in ("l", "later"):
            if typed in ("y", "yes", "n", "no"):
                text = input("Any text to go with it: ")
                return {"decision": "approve" if typed[0] == "y" else "reject", "text": text}
    except EOFError:
        say()
    return None


def follow(host: HostClient, id: str, *, quiet: bool = False) -> Json:
    """Wait until the run ends, or pauses with nobody here to answer. Return its full report."""
    with _explain_interruption(id):
        run: Json = {"after": 0, "said": {}}
        while _is_interactive():
            run = _watch(host, id, run["after"], run["said"])
            if not run["pauses"] or not (answer := _ask(run["pauses"][0]["message"])):
                return dict(host.request("workflow_status", id=id))
            try:
                host.request("workflow_respond", id=id, pause_id=run["pauses"][0]["pause_id"], **answer)
            except Refusal as refusal:  # Someone else answered or cancelled meanwhile.
                note(refusal.message)
        return dict(host.request("workflow_wait", id=id, progress=not (quiet or as_json.get())))


@contextmanager
def _explain_interruption(id: str) -> Iterator[None]:
    """If the wait is cut short, tell the user how to find the run again."""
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


def _watch(host: HostClient, id: str, after: int, last_lines: dict[str, str]) -> Json:
    """Redraw the nodes in place until the run ends or pauses. Only the events past `after` are read."""
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, transient=True) as live:
        while True:
            run: Json = host.request("workflow_glance", id=id, after=after, seconds=_FRAME_SECONDS)
            after, last_lines = run["after"], last_lines | run["said"]
            if run["status"] != "running" or run["pauses"]:
                return run | {"said": last_lines}
            nodes, height = run["nodes"], max(live.console.height - 2, 1)
            first = next((at for at, node in enumerate(nodes) if node["status"] == "running"), 0)
            first = max(min(first - height // 4, len(nodes) - height), 0)
            lines = [
                Text(plain(line), _STYLES[node["status"]][1])
                for node, line in _lines(nodes[first : first + height], last_lines)
            ]
            heading = Text(plain(f"{run['workflow']}, run {id}"), "bold")
            live.update(Text("\n", no_wrap=True, overflow="ellipsis").join([heading, *lines]), refresh=True)


def _lines(nodes: list[Json], last_lines: dict[str, str]) -> Iterator[tuple[Json, str]]:
    width = max(len(node["id"]) for node in nodes)
    for node in nodes:
        state, started = node["status"], node["started"]
        timed = started and (node["ended"] or state == "running")
        took = f"{(node['ended'] or time.time()) - started:.1f} s" if timed else ""
        latest = last_lines.get(node["id"], "") if state == "running" else "waived" if node["waived"] else ""
        if node["items"]:
            latest = f"{node['items']['summary']}  {latest}"
        yield node, f"{_STYLES[state][0]} {node['id']:{width}}  {state:9}  {took:>8}  {latest}".rstrip()


def outcome(run: Json) -> str:
    return "succeeded with failures" if run["despite"] else str(run["status"])


def show_run(run: Json) -> None:
    id = run["id"]
    say(f"{run['workflow']}, run {id}: {outcome(run)}", bold=True)
    arguments = {"ARGUMENTS": run["arguments"]} if run["arguments"] else {}
    for name, value in (run["inputs"] | arguments).items():
        say(f"  {name} = {to_text(value)}")
    for node, line in _lines(run["nodes"], {}):
        say(line, color=color if (color := _STYLES[node["status"]][1]) != "dim" else None)
    for node in run["nodes"]:
        if failed := node["items"] and node["items"]["counts"].get("failed"):
            _show_failed_items(node["items"]["listed"], failed)
        elif node["status"] == "failed":
            say(f"\n{node['id']} failed:", bold=True)
            say("\n".join(filter(None, [node["output"].rstrip(), node["error"]])))
    if run["status"] == "succeeded" and (result := run["result"]):
        say(f"\n{result.rstrip() if isinstance(result, str) else to_text(result, indent=2)}")
    for text in (*(f"warning: {warning}" for warning in run["warnings"]), *run["notes"]):
        note(text)
    for pause in run["pauses"]:
        which = f" --node {shlex.quote(pause['node'])}" if len(run["pauses"]) > 1 else ""
        say(f"\n{pause['message'].rstrip()}\n")
        say(f"Answer with `keelson-mcp workflow respond {id}{which} --approve`, or `--reject`.")


def _show_failed_items(listed: list[Json], count: int) -> None:
    failed = [item for item in listed if item["status"] == "failed"]
    for item in failed:
        say(f"\n{item['id']} ({item['label']}) failed:", bold=True)
        say("\n".join(filter(None, [item["output"].rstrip(), item["error"]])))
    if count > len(failed):
        say(f"\n{count - len(failed):,} more items failed.")


def finish(run: Json) -> None:
    """Print the run that a command waited for, and exit with 1 if it failed or was cancelled."""
    if run["status"] not in ("failed", "cancelled"):
        emit(run, lambda: show_run(run))
        return
    show_run(run)
    emit_error(f"run_{run['status']}", _stop_reason(run), run)
    raise typer.Exit(1)


def show_with_reason(run: Json) -> None:
    show_run(run)
    if run["status"] in ("failed", "cancelled"):
        say(f"\n{_stop_reason(run)}")


def _stop_reason(run: Json) -> str:
    ending = "failed" if run["status"] == "failed" else "was cancelled"
    why = f"The run {ending}. {run['error'] or ''}".strip()
    if (logs := f"`keelson-mcp workflow logs {run['id']}") not in why:
        why += f"\n{logs}` shows what its nodes printed."
    resume = f"`keelson-mcp workflow resume {run['id']}`"
    return why if resume in why else f"{why}\n{resume} reruns what failed or was edited."
