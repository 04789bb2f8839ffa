"""`secret`: set, list and remove secrets. A value is read from a hidden prompt or stdin, and never shown."""

import re
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit
from keelson_mcp.cli.terminal import read_secret
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(name="secret", help="Manage the secrets that configs use as ${secret:NAME}.")

Name = Annotated[str, typer.Argument(help="Letters, digits, dots, dashes and underscores.")]

# Typer's error for an extra argument would echo it, and it may be the secret.
ALLOW_EXTRA_ARGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_BACKENDS = {"keyring": "the OS keyring", "file": "the file vault"}


@app.command("set", context_settings=ALLOW_EXTRA_ARGS)
def set_secret(context: typer.Context, name: Name) -> None:
    """Store a secret. Type it at the hidden prompt, or pipe it in."""
    from keelson_mcp.vault.vault import check_name, check_value

    if context.args:
        raise Refusal(
            "bad_arguments",
            "A secret's value is never taken from the command line, which other programs can read.",
            "Run `keelson-mcp secret set NAME` and type it, or pipe it in.",
        )
    check_name(name)
    data = read_secret(name)
    value = re.sub(r"\r?\n\Z", "", data.decode("utf-8-sig", "surrogateescape"))
    check_value(name, value)
    stored = request("secret_set", name=name, value=value)
    emit(stored, f"Stored {name} in {_BACKENDS[stored['backend']]}. Use it as ${{secret:{name}}}.")


@app.command("list")
def list_secrets() -> None:
    """List the secrets' names."""
    listing = request("secret_list")
    empty = f"No secrets in {_BACKENDS[listing['backend']]}. Add one with `keelson-mcp secret set NAME`."
    emit(listing, "\n".join(listing["names"]) or empty)


@app.command("remove")
def remove_secret(name: Name) -> None:
    """Delete a secret."""
    removed = request("secret_remove", name=name)
    emit(removed, f"Removed {name} from {_BACKENDS[removed['backend']]}.")
