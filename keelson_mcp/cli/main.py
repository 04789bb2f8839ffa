"""The commands of every area under one name, and how their endings become exit codes.

Each area is imported at every start, so none may import anything heavy at module level.
"""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from keelson_mcp.cli import (
    approvals,
    backup,
    chat,
    completion,
    connect,
    demo,
    doctor,
    grants,
    host,
    http_access,
    importing,
    ledger,
    login,
    memory,
    providers,
    ribs,
    secrets,
    servers,
    tools,
    trust,
    ui,
    update,
    usage,
    workflows,
)
from keelson_mcp.cli.output import as_json, emit, emit_error, say
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.version import VERSION

app = typer.Typer(add_completion=False, rich_markup_mode=None)
app.add_typer(host.app)
app.add_typer(tools.app)
app.add_typer(servers.app)
app.add_typer(update.app)
app.add_typer(importing.app)
app.add_typer(grants.app)
app.add_typer(connect.app)
app.add_typer(login.app)
app.add_typer(ledger.app, name="ledger")
app.add_typer(approvals.app, name="approval")
app.add_typer(secrets.app, name="secret")
app.add_typer(ribs.app, name="rib")
app.add_typer(workflows.app, name="workflow")
app.add_typer(chat.app)
app.add_typer(memory.app, name="memory")
app.add_typer(usage.app)
app.add_typer(providers.app, name="provider")
app.add_typer(http_access.app)
app.add_typer(ui.app)
app.add_typer(trust.app)
app.add_typer(doctor.app)
app.add_typer(backup.app)
app.add_typer(completion.app)
app.add_typer(demo.app)

_EXIT_CODES = {"bad_arguments": 2, "no_host": 3, "interrupted": 130}
_CLOSED_PIPE = 141


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON document, for a program.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """One MCP server for every coding agent: confined children, started on use, every call in a ledger."""
    if version:
        emit({"version": VERSION}, lambda: say(f"keelson-mcp {VERSION}"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail(context.get_help())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run one command, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    # `--json` may stand anywhere before `--`, and must be known even if the rest does not parse.
    end = words.index("--") if "--" in words else len(words)
    as_json.set("--json" in words[:end])
    try:
        status = _run([word for word in words[:end] if word != "--json"] + words[end:])
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _CLOSED_PIPE
    sys.exit(status)


def _run(words: list[str]) -> int:
    if instruction := os.environ.get(completion.VARIABLE):
        return completion.answer(app, instruction)
    command = typer.main.get_command(app)
    try:
        with command.make_context("keelson-mcp", words) as context:
            command.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        refusal = _explain(error)
        emit_error(refusal.code, str(refusal))
        return 4 if refusal.code.startswith("unknown_") else _EXIT_CODES.get(refusal.code, 1)
    return 0


def _explain(error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case typer.TyperException() if error.message.startswith("Usage:"):
            return Refusal("bad_arguments", f"Name a command.\n\n{error.message}")
        case typer.TyperException():
            context = getattr(error, "ctx", None)
            remedy = f"See `{context.command_path if context else 'keelson-mcp'} --help`."
            message = error.format_message()
            return Refusal(
                "bad_arguments", message if message.endswith((".", "?")) else f"{message}.", remedy
            )
        case KeyboardInterrupt() | typer.Abort():
            return Refusal("interrupted", "Interrupted.")
        case OSError() if error.filename and error.strerror:
            return Refusal("os_error", f"{error.filename}: {error.strerror}.")
        case OSError():
            return Refusal("os_error", str(error))
    return Refusal("internal_error", f"{type(error).__name__}: {error}.", "This is a fault in keelson-mcp.")
