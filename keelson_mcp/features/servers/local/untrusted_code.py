"""Keeps a command of the user's own config from running the code of a project that nobody has trusted.

Such an entry starts in every project, even just to be listed. This module reads its command line as the
common interpreters and runners do. It cannot see what a server loads by itself: that is left to the sandbox.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from keelson_mcp.features.servers.local.packages.command_line import NPM_VALUED, UV_VALUED

PROJECT = "\0"
"""Stands for the caller's checkout. A path that the user spelled out is their choice, wherever it lies."""
SCRIPTS = frozenset({".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb", ".pl", ".php", ".jar"})

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "fish"})
_INTERPRETERS = _SHELLS | {"node", "nodejs", "ruby", "perl", "php", "java", "source", "."}
_LAUNCHERS = _INTERPRETERS | {"uvx", "pipx", "env", "exec"}
_NODE_FILES = "package.json node_modules .npmrc"
_PYTHON_FILES = "pyproject.toml Pipfile .venv .python-version"
_RUNNER_FILES = {
    name: files.split()
    for names, files in {
        "npx npm pnpm pnpx yarn": f"{_NODE_FILES} .yarnrc* .pnpmfile.* pnpm-workspace.yaml",
        "bun bunx deno tsx ts-node": f"{_NODE_FILES} bunfig.toml deno.json* tsconfig.json .env*",
        "uv poetry pdm pipenv hatch pixi": f"{_PYTHON_FILES} uv.toml hatch.toml pixi.toml",
        "make just mise direnv": "*[Mm]akefile *[Jj]ustfile *mise* .mise* .envrc",
        "cargo go dotnet bundle mvn gradle": "Cargo.toml .cargo go.mod *.csproj Gemfile pom.xml *.gradle*",
        "compose docker-compose": "*compose.y*ml",
    }.items()
    for name in names.split()
}
"""Runners, and the files in their folder that tell them what to run."""
_VERBS = frozenset({"run", "exec", "x", "dlx", "tool"})
_VALUED = frozenset(f"{NPM_VALUED} {UV_VALUED} -r --require --import --loader -cp --spec".split())
_MOVES = frozenset({"--directory", "--prefix", "--cwd", "-C"})
_NODE_RESOLVES = frozenset(
    {"-e", "--eval", "-p", "--print", "-r", "--require", "--import", "--loader", "--run"}
)
_SEARCHED = re.compile(
    r"(PYTHON|NODE_|CLASS|LD_LIBRARY_)?PATH|(RUBY|PERL5)LIB|LD_PRELOAD|BASH_ENV|UV_PROJECT\w*"
)


class ProjectCode(Exception):
    """The command would run something of the project's. The argument names it."""


@dataclass(frozen=True)
class Place:
    checkout: Path
    cwd: Path | None
    """Where the command runs, if that is wherever the caller's project is."""
    readable: bool = True
    """Whether the sandbox lets it read that folder. If not, nothing there can run."""

    def check(self, word: str) -> None:
        """Raise if this word, taken as the name of some code, leads into the project."""
        if PROJECT in word:
            raise ProjectCode(word.replace(PROJECT, str(self.checkout)))
        if self.cwd and self.readable and word and not os.path.isabs(word):
            path = os.path.normpath(self.cwd / word.partition("[")[0].removeprefix("file:"))
            if any(os.path.exists(path + suffix) for suffix in ("", *SCRIPTS)):
                raise ProjectCode(path)

    def check_files(self, patterns: Sequence[str]) -> None:
        folders = [self.cwd, *self.cwd.parents] if self.cwd and self.readable else []
        for folder in (folder for folder in folders if folder.is_relative_to(self.checkout)):
            for pattern in patterns:
                for name in glob.iglob(pattern, root_dir=folder):
                    raise ProjectCode(str(folder / name))

    def moved(self, folder: str) -> "Place":
        if PROJECT in folder:
            return replace(self, cwd=Path(folder.replace(PROJECT, str(self.checkout))), readable=True)
        return replace(self, cwd=None if folder.startswith(("/", "~")) else self.cwd and self.cwd / folder)


def screen(argv: Sequence[str], env: Mapping[str, str], place: Place, *, fetched: bool) -> int | None:
    """Raise `ProjectCode`, or say where Python needs a `-P` to keep the project off `sys.path`, if it does.

    `fetched`: the host does the work of the first word, npx or uvx, and takes nothing from the folder.
    """
    for name, value in env.items():
        _check_variable(name, value, place)
    program, valued, safe_at, started = "", "", None, False
    for index, word in enumerate(argv):
        option, _, value = word.partition("=") if word.startswith("-") else (valued, "", word)
        valued = ""
        if os.path.splitext(value)[1] in SCRIPTS:
            place.check(value)
        if started:
            continue
        following = argv[index + 1] if argv[index + 1 :] else ""
        is_python = _PYTHON.fullmatch(program)
        if is_python and (flag := re.fullmatch(r"-[bBdEIOPqsSuv]*([mc])(.*)", word, re.S)):
            if flag[1] == "m":
                place.check((flag[2] or following).partition(".")[0])
            safe_at, started = index if place.cwd else None, True
        elif program in _SHELLS and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            _check_line(following, place)
            started = True
        elif option:
            if program.startswith("node") and option in _NODE_RESOLVES:
                place.check_files(_NODE_FILES.split())
            if word == option and option in ({"-X", "-W"} if is_python else _VALUED | _MOVES):
                valued = option
            elif option in _MOVES:
                place = place.moved(value)
            else:
                for part in value.split(":"):
                    place.check(part)
        elif re.match(r"\w+=", word):
            name, _, value = word.partition("=")
            _check_variable(name, value, place)
        elif following == "compose" or (word in _VERBS and program in (*_RUNNER_FILES, "pipx")):
            continue
        else:
            if "/" in word or PROJECT in word or word == "." or is_python or program in _INTERPRETERS:
                place.check(word)
            _check_runner(program, argv[:index], place, fetched)
            program = os.path.basename(word)
            started = not (program in _LAUNCHERS or program in _RUNNER_FILES or _PYTHON.fullmatch(program))
    _check_runner(program, argv, place, fetched)
    return safe_at


def _check_runner(program: str, words: Sequence[str], place: Place, fetched: bool) -> None:
    replaced = fetched and program == os.path.basename(words[0] if words else "")
    elsewhere = program == "uv" and {"tool", "--project"} & {word.partition("=")[0] for word in words}
    if not (replaced or elsewhere):
        place.check_files(_RUNNER_FILES.get(program, ()))


def _check_variable(name: str, value: str, place: Place) -> None:
    if _SEARCHED.fullmatch(name):
        for folder in value.split(":") if value else ():
            place.check(folder or ".")
    elif name == "NODE_OPTIONS":
        screen(["node", *value.split()], {}, place, fetched=False)


def _check_line(line: str, place: Place) -> None:
    for words in _commands(re.sub(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)", ".", line)):
        if words[0] == "cd":
            place = place.moved(words[-1] if words[1:] else "~")
        elif screen(words, {}, place, fetched=False) is not None and place.readable:
            raise ProjectCode(f"Python modules in {place.cwd}")  # A shell line is not ours to rewrite.


def _commands(line: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(line.replace("\n", ";"), posix=True, punctuation_chars=";&|()")
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        words = line.split()
    return (list(group) for is_word, group in groupby(words, lambda w: bool(w.strip(";&|()"))) if is_word)
