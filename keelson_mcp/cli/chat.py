"""Talking to a model. The host runs the turn and keeps the conversation; this shows it as it comes."""

import sys
import time
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import as_json, emit, note, plain, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(rich_markup_mode=None)

_EVENT = "notifications/keelson/chat"
_MAX_STDIN_BYTES = 4_000_000
_EVERY_TURN = 2**31


@app.command()
def chat(
    text: Annotated[
        list[str] | None,
        typer.Argument(help="The message; - stands for stdin. With none: stdin, or a prompt on a terminal."),
    ] = None,
    provider: Annotated[str | None, typer.Option(metavar="ID", help="Whose model to use.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A model, or a tier.")] = None,
    resume: Annotated[str | None, typer.Option(metavar="ID", help="Go on with a conversation.")] = None,
    latest: Annotated[bool, typer.Option("--continue", help="Go on with this project's latest.")] = False,
    tools: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Only these host tools. Repeat it.")
    ] = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="No tools and no files.")] = False,
    write: Annotated[bool, typer.Option("--write", help="Allow edits and commands in the checkout.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List this project's conversations.")] = False,
    everywhere: Annotated[bool, typer.Option("--list-all", help="List every project's.")] = False,
    show: Annotated[str | None, typer.Option(metavar="ID", help="Print a conversation.")] = None,
    delete: Annotated[str | None, typer.Option(metavar="ID", help="Delete a conversation.")] = None,
) -> None:
    """Talk to a model that has your tools and can read the project."""
    talking = any([text, provider, model, resume is not None, latest, tools, no_tools, write])
    if sum([talking, listing, everywhere, show is not None, delete is not None]) > 1:
        raise Refusal("bad_arguments", "--list, --list-all, --show and --delete each stand alone.")
    if resume is not None and latest:
        raise Refusal("bad_arguments", "Give --resume or --continue, not both.")
    if tools and no_tools:
        raise Refusal("bad_arguments", "Give --tools or --no-tools, not both.")
    if listing or everywhere:
        _list(everywhere)
    elif show is not None:
        _show(show)
    elif delete is not None:
        request("chat_delete", id=delete)
        emit({"deleted": delete}, lambda: say("Deleted."))
    else:
        interactive = not text and sys.stdin.isatty() and not as_json.get()
        message = None if interactive else _message(text or ["-"])
        choices = {"provider": provider, "model": model, "tools": [] if no_tools else tools, "write": write}
        with _Talk(choices) as talk:
            talk.conversation = talk.request("chat_latest")["conversation"] if latest else resume
            if message is None:
                _converse(talk)
            else:
                _once(talk, message)


class _Talk(HostClient):
    """A connection that prints a turn while it runs. It lasts the whole chat, and so do its servers."""

    def __init__(self, choices: Json) -> None:
        super().__init__()
        self.listeners[_EVENT] = self._hear
        self.conversation: str | None = None
        self.began = False
        """Whether the host has taken any turn on."""
        self._choices = choices
        self._ended: Json = {}
        self._streamed = self._mid_line = False

    def turn(self, text: str) -> Json:
        """Raises `Refusal`, with the code `interrupted` once Ctrl-C has cancelled the turn."""
        self._streamed = False
        try:
            self.request("chat_turn", text=text, conversation=self.conversation, **self._choices)
        except KeyboardInterrupt:
            self.request("chat_interrupt")
            raise Refusal("interrupted", "The turn was cancelled.") from None
        else:
            if self._ended["status"] != "ok":
                raise Refusal("cancelled", "The turn was stopped from elsewhere.")
            if not self._streamed:
                self._print(self._ended["text"])
        finally:
            self._end_line()
        return {"conversation": self.conversation} | self._ended

    def _hear(self, event: Json) -> None:
        match event["type"]:
            case "started":
                self.conversation, self.began = event["conversation"], True
            case "text":
                self._streamed = True
                self._print(event["text"])
            case "tool":
                self._streamed = False
                self._remark(f"{'✓' if event['ok'] else '✗'} {event['name']} {event['arguments']}")
            case "notice":
                self._remark(f"note: {event['text']}")
            case "ended":
                self._ended = event["turn"]

    def _print(self, text: str) -> None:
        # A piece may end between the halves of CRLF.
        if (text := text.removesuffix("\r")) and not as_json.get():
            print(plain(text), end="", flush=True)
            self._mid_line = not text.endswith("\n")

    def _end_line(self) -> None:
        if self._mid_line:
            self._print("\n")

    def _remark(self, text: str) -> None:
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


def _once(talk: _Talk, message: str) -> None:
    try:
        emit(talk.turn(message), lambda: None)
    except Refusal as refusal:
        if not talk.began:
            raise
        remedy = f"{refusal.remedy}\n{_way_back(talk)}".lstrip()
        raise Refusal(refusal.code, refusal.message, remedy) from None


def _converse(talk: _Talk) -> None:
    with suppress(ImportError):
        import_module("readline")  # With it, `input` has line editing and history.
    if talk.conversation is not None:
        _print_turns(talk.request("chat_show", id=talk.conversation, turns=1))
    note("Ctrl-C cancels a turn, and Ctrl-D leaves. End a line with \\ to go on to another.")
    while (message := _read()) is not None:
        try:
            if message.strip():
                talk.turn(message)
        except Refusal as refusal:
            if refusal.code == "host_gone" or not (talk.began or refusal.code == "interrupted"):
                raise
            note(str(refusal))
    if talk.conversation:
        note(_way_back(talk))


def _read() -> str | None:
    """The next message, which is empty after Ctrl-C and None after Ctrl-D."""
    try:
        lines = [input("\n> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], input("  ")
    except (EOFError, KeyboardInterrupt) as ending:
        say()
        return None if isinstance(ending, EOFError) else ""
    return "\n".join(lines)


def _way_back(talk: _Talk) -> str:
    return f"`keelson-mcp chat --resume {talk.conversation}` goes on with the conversation."


def _list(everywhere: bool) -> None:
    found = request("chat_list", everywhere=everywhere)

    def row(each: Json) -> list[object]:
        last = time.strftime("%Y-%m-%d %H:%M", time.localtime(each["updated"]))
        where = [(each["project"] or "").removesuffix("/.git")] if everywhere else []
        return [each["id"], last, each["turns"], *where, each["title"]]

    headers = ["conversation", "last", "turns", *(["in"] if everywhere else []), "began with"]
    rows = list(map(row, found["conversations"]))
    emit(found, lambda: table(headers, rows) if rows else say("No conversations yet."))


def _show(id: str) -> None:
    found = request("chat_show", id=id, turns=_EVERY_TURN)
    emit(found, lambda: _print_turns(found))


def _print_turns(found: Json) -> None:
    for turn in found["turns"]:
        say(f"> {turn['prompt']}", bold=True)
        for use in turn["tools"]:
            say(f"{'✓' if use['ok'] else '✗'} {use['name']}")
        ending = None if turn["status"] == "ok" else f"[{turn['status']}] {turn['error'] or ''}".rstrip()
        say("\n".join(filter(None, [turn["text"], ending])) + "\n")
