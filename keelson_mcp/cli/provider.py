"""`provider`: add, list, remove and test model providers."""

from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.cli.secret import ALLOW_EXTRA_ARGS
from keelson_mcp.cli.terminal import read_secret
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(name="provider", help="Set up the models that workflows, ribs and chat use.")

Id = Annotated[str, typer.Argument(metavar="ID", help="The provider's id.")]


@app.command(context_settings=ALLOW_EXTRA_ARGS)
def add(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="claude, codex, copilot, pi, or any other name.")],
    kind: Annotated[
        str | None,
        typer.Option(help="gateway, claude, codex, copilot or pi. By default, inferred from the id."),
    ] = None,
    base_url: Annotated[str | None, typer.Option(help="Such as http://127.0.0.1:11434/v1.")] = None,
    model: Annotated[str | None, typer.Option(help="The provider's default model.")] = None,
    protocol: Annotated[str | None, typer.Option(help="For a gateway: responses (default) or chat.")] = None,
    key: Annotated[
        bool, typer.Option("--key", help="Read an API key from a hidden prompt or stdin, into the vault.")
    ] = False,
    tier: Annotated[
        list[str] | None,
        typer.Option(metavar="TIER=MODEL", help="TIER is fast, balanced or deep. Repeatable."),
    ] = None,
    default: Annotated[bool, typer.Option("--default", help="Make it the default provider.")] = False,
) -> None:
    """Add a vendor's agent or an OpenAI-compatible gateway. A gateway needs --base-url and --model."""
    if context.args:  # Do not echo them, because one may be the key.
        raise Refusal(
            "bad_arguments",
            "The command got an argument or option that it does not take. --key takes no value: type the key "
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
    summary = f"Added {id}" + (", as the default" if added["default"] else "")
    kept = f" Its key is the secret {added['secret']}." if added["secret"] else ""
    emit(added, f"{summary}.{kept} Try it with `keelson-mcp provider test {id}`.")


@app.command("list")
def list_() -> None:
    """List the providers."""
    found = request("list_providers")
    empty = "No providers yet. Add one, as in `keelson-mcp provider add claude`."
    rows = [
        (p["id"] + " (default)" * p["default"], p["kind"], p["model"], p["protocol"], p["base_url"])
        for p in found["providers"]
    ]
    emit(found, lambda: table(["provider", "kind", "model", "protocol", "base url"], rows, empty))


@app.command()
def remove(id: Id) -> None:
    """Remove a provider from the config. Its key stays in the vault."""
    removed = request("remove_provider", id=id)
    kept = f" `keelson-mcp secret remove {removed['kept']}` deletes its key." if removed["kept"] else ""
    emit(removed, f"Removed {id}.{kept}")


@app.command()
def test(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Omit it to test the default.")] = None,
    model: Annotated[str | None, typer.Option(help="A model's name, or a tier.")] = None,
) -> None:
    """Run one short turn on a provider."""
    result = request("test_provider", id=id, model=model)

    def render() -> None:
        for text in result["notices"]:
            note(text)
        who = result["id"] + (f" ({result['model']})" if result["model"] else "")
        say(f"{who} answered in {result['seconds']} s, for {result['input']} + {result['output']} tokens:")
        say(result["text"])

    emit(result, render)


def _read_key(id: str) -> str:
    from keelson_mcp.vault.vault import check_value

    name = f"provider_{id}"
    data = read_secret(name)
    check_value(name, key := data.decode("utf-8-sig", "surrogateescape").strip())
    return key
