"""`completion`: shell completion, using typer's scripts."""

from typing import Annotated, Literal

import typer
from typer.completion import (  # type: ignore[attr-defined]
    completion_init,
    get_completion_script,
    shell_complete,
)

from keelson_mcp.cli.output import emit

PROGRAM = "keelson-mcp"
VARIABLE = "_KEELSON_MCP_COMPLETE"
"""The completion script sets this when it asks for candidates."""


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(help="Your shell.")]) -> None:
    """Print a shell completion script.

    For bash, add this to ~/.bashrc: eval "$(keelson-mcp completion bash)"
    """
    script = get_completion_script(prog_name=PROGRAM, complete_var=VARIABLE, shell=shell)
    emit(script, script)


def answer(program: typer.Typer, instruction: str) -> int:
    """Print the candidates that the completion script asked for."""
    # `add_completion` would do this too, along with an option that edits the shell's start-up file.
    completion_init()
    return shell_complete(typer.main.get_command(program), {}, PROGRAM, VARIABLE, instruction)
