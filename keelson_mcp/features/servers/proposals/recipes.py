"""What popular servers need, and which server a command line starts. The facts are in `recipes.toml`."""

import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Literal

from pydantic import BaseModel

from keelson_mcp.contract.json import Json

_RUNNERS = (
    *("npx", "uvx", "bunx", "pnpx", "npm exec", "npm x", "pnpm dlx", "yarn dlx", "bun x"),
    *("uv tool run", "uv run", "pipx run"),
)
_INTERPRETER = re.compile(r"(python|pypy|node|nodejs|bun|tsx)[\d.]*t?")
_TAKES_A_VALUE = """
    -p --package --registry --prefix --cache --from --spec --python --with -w --with-editable --extra
    --with-requirements --directory --project --group --env-file --index --index-url -i --default-index
    --extra-index-url --exclude-newer --constraints -X -W -r --require --import
"""


class Option(BaseModel, frozen=True, extra="forbid"):
    """A flag that is added, unless the entry has it, or one of the flags or variables in `unless`."""

    flag: str
    program: list[str] = []
    """Its value is the first of these that is on PATH."""
    unless: list[str] = []
    why: str


class Data(BaseModel, frozen=True, extra="forbid"):
    """A data file that a server keeps inside its own npm package, unless a variable says where."""

    variable: str
    folder: str
    names: list[str]
    """Today's name first."""


class Recipe(BaseModel, frozen=True, extra="forbid"):
    packages: list[str] = []
    programs: list[str] = []
    settings: Json = {}
    data: Data | None = None
    note: str = ""
    # The rest matters only in a sandbox.
    operands: bool = False
    """Every argument that is no flag is a folder to work in."""
    project: Literal["never", "unless_named", "always"] = "never"
    """Whether it writes the caller's project. `unless_named`: if the entry names no other folder."""
    offline: bool = False
    browser: bool = False
    """Where there is no listener, it needs unix sockets and all of /proc."""
    cached_data: list[str] = []
    """Folders of the user's cache in which it keeps what is no cache, such as logins."""
    runs: list[str] = []
    """Programs that it uses if they are on PATH."""
    installs: list[str] = []
    """Folders among its venv's packages in which it runs `npm install` on first use."""
    options: list[Option] = []
    cannot: dict[str, str] = {}
    """Flags that cannot work confined, and what each does."""


@dataclass(frozen=True, slots=True)
class Invocation:
    runner: str
    """Such as `npx` or `uv run`. Empty if an installed program is started, directly or by an interpreter."""
    program: str
    """The package, module, script or command that is the server."""
    own: int
    """Where, among the arguments, the server's own begin."""


def invocation(command: str, args: Sequence[str]) -> Invocation:
    name, valued = os.path.basename(command), _TAKES_A_VALUE.split()
    if not _INTERPRETER.fullmatch(name) and not any(name == runner.split()[0] for runner in _RUNNERS):
        return Invocation("", command, 0)
    words, is_value = [name], False
    for index, word in enumerate(args):
        if is_value or word.startswith("-"):
            is_value = not is_value and word in valued
        elif any(f"{runner} ".startswith(" ".join([*words, word, ""])) for runner in _RUNNERS):
            words.append(word)
        else:
            runner = "" if (typed := " ".join(words)) not in _RUNNERS else typed
            inner = invocation(word, args[index + 1 :])  # As in `uv run python -m server`.
            return Invocation(runner or inner.runner, inner.program, index + 1 + inner.own)
    return Invocation("", command, len(args))


def recognise(*programs: str) -> tuple[str, Recipe] | None:
    """The name and recipe of the server that is called, or installed as, one of these."""
    for program in programs:
        unversioned = re.split(r"(?<=[^/])@|[=<>~!]=|[<>\[]", program)[0]
        spellings = {unversioned, unversioned.replace("_", "-")}
        if program.startswith(("/", ".", "~", "$")) or "/bin/" in program or "/.bin/" in program:
            spellings.add(os.path.basename(program))
        for name, recipe in recipes().items():
            installed = any(f"node_modules/{package}/" in f"{program}/" for package in recipe.packages)
            if installed or spellings & {*recipe.packages, *recipe.programs}:
                return name, recipe
    return None


@cache
def recipes() -> dict[str, Recipe]:
    text = resources.files(__package__).joinpath("recipes.toml").read_text(encoding="utf-8")
    return {name: Recipe.model_validate(table) for name, table in tomllib.loads(text).items()}
