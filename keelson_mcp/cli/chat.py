"""`chat`: talk to a model. The host runs each turn and stores the conversation, and this prints it."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import as_json, emit, local_time, note, plain, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

_EVENT = "notifications/keelson/chat"
_MAX_STDIN_BYTES = 4_000_000
_ALL_TURNS = 2**31
_MARKS = {True: "✓", False: "✗", None: "…"}
"""For a call that succeeded, failed or has not ended."""


def chat(
    text: Annotated[
        list[str] | None,
        typer.Argument(help="The message, where - means stdin. Omit it to read stdin or chat interactively."),
    ] = None,
    provider: Annotated[str | None, typer.Option(metavar="ID", help="The provider to use.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A model name or a tier.")] = None,
    resume: Annotated[str | None, typer.Option(metavar="ID", help="Resume this conversation.")] = None,
    latest: Annotated[bool, typer.Option("--continue", help="Resume this project's last chat.")] = False,
    tools: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Allow only these host tools. Repeatable.")
    ] = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="Allow no tools and no file access.")] = False,
    write: Annotated[bool, typer.Option("--write", help="Allow edits and commands in the checkout.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List this project's conversations.")] = False,
    everywhere: Annotated[bool, typer.Option("--list-all", help="List those of every project.")] = False,
    show: Annotated[str | None, typer.Option(metavar="ID", help="Print a conversation.")] = None,
    delete: Annotated[str | None, typer.Option(metavar="ID", help="Delete a conversation.")] = None,
) -> None:
    """Talk to a model that has your tools and can read the project."""
    talking = any([text, provider, model, resume is not None, latest, tools, no_tools, write])
    if sum([talking, listing, everywhere, show is not None, delete is not None]) > 1:
        raise Refusal("bad_arguments", "--list, --list-all, --show and --delete take no other options.")
    if resume is not None and latest:
        raise Refusal("bad_arguments", "Give --resume or --continue, not both.")
    if tools and no_tools:
        raise Refusal("bad_arguments", "Give --tools or --no-tools, not both.")
    if listing or everywhere:
        _list(everywhere)
    elif show is not None:
        found = request("chat_show", id=show, turns=_ALL_TURNS)
        emit(found, lambda: _print_turns(found))
    elif delete is not None:
        request("chat_delete", id=delete)
        emit({"deleted": delete}, "Deleted.")
    else:
        interactive = not text and sys.stdin.isatty() and not as_json.get()
        message = None if interactive else _message(text or ["-"])
        choices = {"provider": provider, "model": model, "tools": [] if no_tools else tools, "write": write}
        with _ChatClient(choices) as client:
            client.conversation = client.request("chat_latest")["conversation"] if latest else resume
            if message is None:
                _interact(client)
            else:
                _send_once(client, message)


class _ChatClient(HostClient):
    """A connection that prints each turn as it runs. It stays open so that its servers keep running."""

    def __init__(self, choices: Json) -> None:
        super().__init__()
        self.listeners[_EVENT] = self._on_event
        self.conversation: str | None = None
        self.started = False
        """Whether the host has started any turn."""
        self._choices = choices
        self._last_turn: Json = {}
        self._mid_line = False

    def turn(self, text: str) -> Json:
        """Raises `Refusal`, with the code `interrupted` once Ctrl-C has cancelled the turn."""
        try:
            self.request("chat_turn", text=text, conversation=self.conversation, **self._choices)
        except KeyboardInterrupt:
            self.request("chat_interrupt")
            raise Refusal("interrupted", "The turn was cancelled.") from None
        else:
            if self._last_turn["status"] != "ok":
                raise Refusal("cancelled", "The turn was stopped from elsewhere.")
        finally:
            self._end_line()
        return {"conversation": self.conversation} | self._last_turn

    def _on_event(self, event: Json) -> None:
        match event["type"]:
            case "started":
                self.conversation, self.started = event["conversation"], True
            case "text":
                self._print(event["text"])
            case "tool_start" if not sys.stderr.isatty():
                self._end_line()
            case "tool_start" | "tool":
                self._print_note(f"{_MARKS[event['ok']]} {event['name']} {event['arguments']}")
            case "notice":
                self._print_note(f"note: {event['text']}")
            case "ended":
                self._last_turn = event["turn"]

    def _print(self, text: str) -> None:
        # A chunk may end between CR and LF.
        if (text := text.removesuffix("\r")) and not as_json.get():
            print(plain(text), end="", flush=True)
            self._mid_line = not text.endswith("\n")

    def _end_line(self) -> None:
        if self._mid_line:
            self._print("\n")

    def _print_note(self, text: str) -> None:
        self._end_line()
        note(" ".join(text.split()))


def _message(words: list[str]) -> str:
    if "-" not in words:
        return " ".join(words)
    if len(piped := sys.stdin.buffer.read(_MAX_STDIN_BYTES + 1)) > _MAX_STDIN_BYTES:
        remedy = "Put it in a file of the project, and name the file."
        raise Refusal("bad_arguments", f"stdin is over the limit of {_MAX_STDIN_BYTES:,} bytes.", remedy)
    try:
        text = piped.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise Refusal("bad_arguments", "stdin is not UTF-8 text.", "Convert it with `iconv`.") from None
    at = words.index("-")
    return "\n\n".join(filter(None, [" ".join(words[:at]), text.rstrip("\n"), " ".join(words[at + 1 :])]))


def _send_once(client: _ChatClient, message: str) -> None:
    try:
        emit(client.turn(message), lambda: None)
    except Refusal as refusal:
        if not client.started:
            raise
        remedy = f"{refusal.remedy}\n{_resume_hint(client)}".lstrip()
        raise Refusal(refusal.code, refusal.message, remedy) from None


def _interact(client: _ChatClient) -> None:
    with suppress(ImportError):
        import_module("readline")  # With it, `input` has line editing and history.
    if client.conversation is not None:
        _print_turns(client.request("chat_show", id=client.conversation, turns=1))
    note("Ctrl-C cancels a turn, and Ctrl-D exits. End a line with \\ to continue on the next.")
    while (message := _read_message()) is not None:
        try:
            if message.strip():
                client.turn(message)
        except Refusal as refusal:
            if refusal.code == "host_gone" or not (client.started or refusal.code == "interrupted"):
                raise
            note(str(refusal))
    if client.conversation:
        note(_resume_hint(client))


def _read_message() -> str | None:
    """The next message, which is empty after Ctrl-C and None after Ctrl-D."""
    try:
        lines = [input("\n> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], input("  ")
    except (EOFError, KeyboardInterrupt) as ending:
        say()
        return None if isinstance(ending, EOFError) else ""
    return "\n".join(lines)


def _resume_hint(client: _ChatClient) -> str:
    return f"`keelson-mcp chat --resume {client.conversation}` continues the conversation."


def _list(everywhere: bool) -> None:
    found = request("chat_list", everywhere=everywhere)

    def row(each: Json) -> list[object]:
        where = [(each["project"] or "").removesuffix("/.git")] if everywhere else []
        return [each["id"], local_time(each["updated"]), each["turns"], *where, each["title"]]

    headers = ["conversation", "last", "turns", *(["in"] if everywhere else []), "began with"]
    rows = list(map(row, found["conversations"]))
    emit(found, lambda: table(headers, rows, "No conversations yet."))
    if found["total"] > len(rows):
        note(f"These are the latest {len(rows)} of {found['total']:,}. The viewer's Chat page has the rest.")


def _print_turns(found: Json) -> None:
    for turn in found["turns"]:
        say(f"> {turn['prompt']}", bold=True)
        for step in turn["steps"]:
            say(step["text"].rstrip() if "text" in step else f"{_MARKS[step['ok']]} {step['name']}")
        if turn["status"] != "ok":
            say(f"[{turn['status']}] {turn['error'] or ''}".rstrip())
        say()
