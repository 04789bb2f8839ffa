"""Shell completion, by typer's scripts."""

from enum import StrEnum
from typing import Annotated

import typer
from typer.completion import (  # type: ignore[attr-defined]
    completion_init,
    get_completion_script,
    shell_complete,
)

from keelson_mcp.cli.output import emit

PROGRAM = "keelson-mcp"
VARIABLE = "_KEELSON_MCP_COMPLETE"
"""Set by a script when it asks for the words that may come next."""

app = typer.Typer()


class ShellName(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"


@app.command()
def completion(shell: Annotated[ShellName, typer.Argument(help="The shell to complete in.")]) -> None:
    """Print a completion script. In ~/.bashrc: eval "$(keelson-mcp completion bash)"."""
    emit(get_completion_script(prog_name=PROGRAM, complete_var=VARIABLE, shell=shell.value))


def answer(program: typer.Typer, instruction: str) -> int:
    """Print the words that a script asks for."""
    # `add_completion` would do this too, along with an option that edits the shell's start-up file.
    completion_init()
    return shell_complete(typer.main.get_command(program), {}, PROGRAM, VARIABLE, instruction)
