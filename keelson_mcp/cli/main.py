"""The table of commands, and how their errors become exit codes.

Every command's module is imported at each start, so none may import anything heavy at module level.
"""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from keelson_mcp.cli import (
    add,
    approval,
    backup,
    chat,
    completion,
    connect,
    demo,
    doctor,
    grant,
    import_,
    ledger,
    login,
    mcp_registry,
    memory,
    project,
    provider,
    rib,
    secret,
    serve,
    servers,
    service,
    status,
    stop,
    token,
    tools,
    trust,
    ui,
    update,
    usage,
    workflow,
)
from keelson_mcp.cli.output import as_json, emit, emit_error
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.version import VERSION

_COMMANDS: list[Callable[..., None]] = [
    *(demo.demo, import_.import_, connect.connect, connect.disconnect, status.status, doctor.doctor),
    *(servers.list_, mcp_registry.search, add.add, servers.remove, servers.enable, servers.disable),
    *(servers.restart, servers.logs, update.update, grant.grant, login.login),
    *(tools.tools, tools.call, chat.chat, usage.usage, ui.ui, trust.trust, token.token, backup.backup),
    *(serve.stdio, serve.serve, serve.start, stop.stop, completion.completion),
]
_GROUPS = [
    *(approval.app, ledger.app, memory.app, project.app, provider.app, rib.app, secret.app),
    *(service.app, workflow.app),
]
_EXIT_CODES = {"bad_arguments": 2, "no_host": 3, "interrupted": 130}
_CLOSED_PIPE = 141

app = typer.Typer(add_completion=False, rich_markup_mode=None)
for command in _COMMANDS:
    app.command(command.__name__.removesuffix("_"))(command)
for group in _GROUPS:
    app.add_typer(group, no_args_is_help=True)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """One MCP server in front of all your others, for every coding agent.

    It starts each server on first use, runs it in a sandbox, and records every call in a ledger. To get
    started, run `demo`, then `import`, then `connect all`.
    """
    if version:
        emit({"version": VERSION}, f"keelson-mcp {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail(context.get_help())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run one command, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    # `--json` may come anywhere before `--`, and must take effect even if the rest does not parse.
    end = words.index("--") if "--" in words else len(words)
    as_json.set("--json" in words[:end])
    try:
        exit_code = _run([word for word in words[:end] if word != "--json"] + words[end:])
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = _CLOSED_PIPE
    sys.exit(exit_code)


def _run(words: list[str]) -> int:
    if instruction := os.environ.get(completion.VARIABLE):
        return completion.answer(app, instruction)
    command = typer.main.get_command(app)
    try:
        with command.make_context("keelson-mcp", words) as context:
            command.invoke(context)
    except typer.Exit as request:
        return request.exit_code
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        refusal = _as_refusal(error)
        emit_error(refusal.code, str(refusal))
        return 4 if refusal.code.startswith("unknown_") else _EXIT_CODES.get(refusal.code, 1)
    return 0


def _as_refusal(error: BaseException) -> Refusal:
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
    return Refusal("internal_error", f"{type(error).__name__}: {error}.", "This is a bug in keelson-mcp.")
