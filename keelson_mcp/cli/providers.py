"""`provider add|list|remove|test`."""

from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.cli.secrets import TAKE_STRAYS
from keelson_mcp.cli.terminal import read_secret
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(help="Set up the models that workflows, ribs and chat use.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID", help="The provider's id.")]


@app.command(context_settings=TAKE_STRAYS)
def add(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="claude, codex, copilot, pi, or a name of yours.")],
    kind: Annotated[
        str | None, typer.Option(help="gateway, claude, codex, copilot or pi. By default, as the id says.")
    ] = None,
    base_url: Annotated[str | None, typer.Option(help="Such as http://127.0.0.1:11434/v1.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to use unless another is asked for.")] = None,
    protocol: Annotated[
        str | None, typer.Option(help="A gateway's: responses (the default) or chat.")
    ] = None,
    key: Annotated[
        bool, typer.Option("--key", help="Read an API key from a hidden prompt or stdin, into the vault.")
    ] = False,
    tier: Annotated[
        list[str] | None, typer.Option(metavar="TIER=MODEL", help="For fast, balanced or deep. Repeatable.")
    ] = None,
    default: Annotated[bool, typer.Option("--default", help="Use it unless another is asked for.")] = False,
) -> None:
    """Add a vendor's agent, or an OpenAI-compatible gateway, which needs --base-url and --model."""
    if context.args:  # They are not repeated, as one may be the key.
        raise Refusal(
            "bad_arguments",
            "The command has a word or an option that it does not take. --key takes no value: type the key "
            "at its prompt, or pipe it in.",
            "See `keelson-mcp provider add --help`.",
        )
    tiers = {name: value for name, _, value in (each.partition("=") for each in tier or ())}
    if not all(tiers.values()):
        raise Refusal("bad_arguments", "--tier takes TIER=MODEL.", "Write it as `--tier fast=qwen3:1.7b`.")
    given = {"kind": kind, "model": model, "protocol": protocol, "tiers": tiers, "default": default}
    entry = {name: value for name, value in given.items() if value}
    added = request("add_provider", id=id, entry=entry, base_url=base_url, key=_read_key(id) if key else None)
    for text in added["notices"]:
        note(text)
    news = f"Added {id}" + (", as the default" if added["default"] else "")
    kept = f" Its key is the secret {added['secret']}." if added["secret"] else ""
    emit(added, lambda: say(f"{news}.{kept} Try it with `keelson-mcp provider test {id}`."))


@app.command("list")
def list_() -> None:
    """Show the providers."""
    found = request("list_providers")
    empty = "No providers yet. Add one, as in `keelson-mcp provider add claude`."
    emit(found, lambda: _render(found["providers"]) if found["providers"] else say(empty))


@app.command()
def remove(id: Id) -> None:
    """Take a provider out of the config. Its key stays in the vault."""
    gone = request("remove_provider", id=id)
    kept = f" `keelson-mcp secret remove {gone['kept']}` deletes its key." if gone["kept"] else ""
    emit(gone, lambda: say(f"Removed {id}.{kept}"))


@app.command()
def test(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="By default, the default one.")] = None,
    model: Annotated[str | None, typer.Option(help="A model's name, or a tier.")] = None,
) -> None:
    """Run one short turn on a provider."""
    tried = request("test_provider", id=id, model=model)

    def render() -> None:
        for text in tried["notices"]:
            note(text)
        who = tried["id"] + (f" ({tried['model']})" if tried["model"] else "")
        say(f"{who} answered in {tried['seconds']} s, for {tried['input']} + {tried['output']} tokens:")
        say(tried["text"])

    emit(tried, render)


def _read_key(id: str) -> str:
    from keelson_mcp.vault.vault import check_value

    name = f"provider_{id}"
    data = read_secret(name)
    check_value(name, key := data.decode("utf-8-sig", "surrogateescape").strip())
    return key


def _render(providers: list[Json]) -> None:
    rows = [
        (
            p["id"] + (" (default)" if p["default"] else ""),
            p["kind"],
            p["model"],
            p["protocol"],
            p["base_url"],
        )
        for p in providers
    ]
    table(["provider", "kind", "model", "protocol", "base url"], rows)
