"""Finds a command, and follows it through links, shims, `#!` lines and wrappers to all that it runs.

Once the search has passed a tainted path (see `inferred_grants`), only a runtime's installation is granted.
"""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, islice
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.launch import Launch
from keelson_mcp.guardian.runtimes.inferred_grants import InferredGrants
from keelson_mcp.guardian.runtimes.installations import Installations, is_system, package_store
from keelson_mcp.guardian.runtimes.source_files import CODE, SourceFiles
from keelson_mcp.guardian.runtimes.toolchains import Toolchains
from keelson_mcp.guardian.runtimes.version_managers import resolve_shim
from keelson_mcp.guardian.runtimes.wrappers import SHELLS, Command, commands_in, inline_text, unwrap
from keelson_mcp.system.file_reads import head, is_program

_INTERPRETER = re.compile(
    rf"(python|pypy|node|nodejs|bun|deno|tsx|ruby|perl|php|java|dotnet|go|uv|{'|'.join(SHELLS)})[\d.]*t?"
)
_NEED_PROC = ("bun", "bun.exe", "dotnet")
_LISTS_CWD = re.compile(r"(bunx|pnpx|bun( -\S+)* (x|run)|pnpm( -\S+)* dlx) ")
_MAX_DEPTH = 8
_MAX_COMMANDS = 300
_MAX_WRAPPER = 1 << 15


def find_command(launch: Launch, cwd: str) -> str:
    name = launch.argv[0]
    if "/" not in name:
        own = filter(os.path.isabs, launch.env.get("PATH", "").split(":"))
        if found := shutil.which(name, path=":".join([*own, *launch.search_path])):
            return found
        hint = " Its arguments belong in `args`." if " " in name else ""
        raise Refusal(
            "command_not_found",
            f"The command {name!r} is not on the caller's PATH ({':'.join(launch.search_path)}).",
            f"Install it, or give its full path as `command`.{hint}",
        )
    path = str(Path(cwd, name))
    if not os.path.isfile(path):
        raise Refusal("command_not_found", f"The command {path} does not exist.", "Correct `command`.")
    if not os.access(path, os.X_OK):
        remedy = f"Run `chmod +x {shlex.quote(str(path))}`."
        raise Refusal("command_not_executable", f"{path} is not executable.", remedy)
    return path


class Runtime:
    """Adds the grants and variables that one launch needs to `inferred`."""

    def __init__(self, launch: Launch, cwd: str, inferred: InferredGrants) -> None:
        self._launch, self._cwd, self._inferred = launch, Path(cwd), inferred
        self._installations = Installations(self._inferred, launch)
        self._sources = SourceFiles(self._inferred)
        self._toolchains = Toolchains(self._inferred, self._installations, launch)
        self._search = launch.env["PATH"].split(":") if "PATH" in launch.env else launch.search_path
        self._shims: dict[Path, Path | None] = {}
        self._wrapped: list[tuple[Command, bool, int]] = []
        self._in_wrapper = False
        self.needs_own_proc = False
        """Whether it may run Bun or .NET, which abort if they cannot read /proc/self."""
        self.lists_cwd = False
        """Whether it may run a package runner that does not start unless it can list its working folder."""

    def discover(self, command: str) -> str:
        """Return the program to run, which differs from the command if that is a version manager's shim."""
        launch = self._launch
        self._toolchains.choices(self._cwd)
        self._inferred.drop_refused(0)
        env = {
            **self._inferred.env,
            "HOME": str(launch.user_home),
            "PATH": ":".join(self._search),
            **launch.env,
        }
        first = Command((command, *launch.argv[1:]), self._cwd, env)
        program = self._command(Path(command), first, tainted=False, depth=0)

        # The rest may never run, so a place that is refused is left out and does not stop the start.
        required, self._in_wrapper = len(self._inferred.grants), True
        self._toolchains.homes(env)
        self._toolchains.search(self._search)
        if launch.toolchains:
            self.needs_own_proc |= _which("bun", first) is not None
            self._search = [*self._search, *map(str, self._installations.uv_pythons())]
        else:  # A shell's text may be a model's, and must not choose its own grants.
            for wrapped in islice(self._wrapped, _MAX_COMMANDS):  # The list grows as wrappers lead to others.
                with contextlib.suppress(Refusal):
                    self._follow(*wrapped)
        self._inferred.drop_refused(required)
        return str(program)

    @property
    def search_path(self) -> str:
        """All of the PATH, since leaving a folder out would let another program answer to a name."""
        return ":".join(self._search)

    def _follow(self, command: Command, tainted: bool, depth: int) -> None:
        """Grant what a command that a wrapper would start needs."""
        name = command.argv[0]
        self._toolchains.homes(command.env)
        if not tainted:
            self._toolchains.search(command.env["PATH"].split(":"))
        if name in (".", "source"):
            sourced = command.cwd / command.argv[-1]
            if sourced.name == "nvm.sh" and not self._inferred.is_tainted(sourced):
                self._installations.manager(sourced.resolve().parent)
            elif sourced.name == "activate" and not tainted:
                self._toolchains.search([str(sourced.parent)])
        elif name == "exec":
            self._later([unwrap(command)], tainted, depth)
        elif path := _which(name, command):
            self._command(path, command, tainted, depth)

    def _later(self, commands: Sequence[Command | None], tainted: bool, depth: int) -> None:
        if depth < _MAX_DEPTH:
            self._wrapped += [(command, tainted, depth + 1) for command in commands if command]

    def _command(self, path: Path, command: Command, tainted: bool, depth: int) -> Path:
        """Grant a program and the code that its arguments name. `tainted` applies to the arguments."""
        program = self._program(path, command, tainted, depth)
        self._later([unwrap(command)], tainted, depth)
        self.lists_cwd |= bool(_LISTS_CWD.match(" ".join([program.name, *command.argv[1:], ""])))
        if program.name in SHELLS and (inline := inline_text(command)):
            self._later(list(commands_in(*inline)), tainted, depth)
        elif _INTERPRETER.fullmatch(program.name) and not tainted:
            script = self._sources.named(program.name, command.argv[1:], command.cwd)
            if program.name == "java":
                self._sources.class_path(command.env.get("CLASSPATH", ""), command.cwd)
                if command.cwd != self._cwd and not self._inferred.is_shared(command.cwd):
                    self._inferred.add(command.cwd, "list")  # It opens the folder that a wrapper chose.
            if script and program.name in SHELLS:
                after = islice(dropwhile(lambda word: word.startswith("-"), command.argv[1:]), 1, None)
                self._wrapper(replace(command, argv=(str(script), *after)), False, depth)
        return program

    def _program(self, path: Path, command: Command, tainted: bool, depth: int) -> Path:
        # Whoever wrote the name, the interpreters on the PATH are the user's own choice.
        usual = _INTERPRETER.fullmatch(path.name) and str(path.parent) in self._search
        tainted = (tainted and not usual) or self._inferred.is_tainted(path)
        if not tainted and (target := self._shim_target(path)):
            path, tainted = target, self._inferred.is_tainted(target)
        real = Path(os.path.realpath(path))
        if tainted:
            self._installations.interpreter(real)
        else:
            self._inferred.add(real)
            self._installations.around(real.parent)
        venvs = {p.parent.parent for p in (path, real) if os.path.isfile(p.parent.parent / "pyvenv.cfg")}
        for venv in venvs:
            self._installations.venv(venv, tainted)
            if not tainted:
                self._sources.editable(venv)
        if real.name.startswith("python") and not venvs:
            self._installations.user_packages(real.name)
        self.needs_own_proc |= real.name in _NEED_PROC or os.path.isfile(f"{real}.runtimeconfig.json")
        if depth >= _MAX_DEPTH:
            return path
        if interpreter := _interpreter(real, command):
            self._program(interpreter, command, tainted, depth + 1)
            if interpreter.name in SHELLS:
                self._wrapper(replace(command, argv=(str(real), *command.argv[1:])), tainted, depth)
        if tainted:
            return path
        if interpreter or package_store(real):
            is_bun = interpreter is not None and interpreter.name == "bun"
            self._sources.script(real, real.suffix in CODE, listed=is_bun)
        elif os.path.isfile(f"{real}.runtimeconfig.json"):
            self._sources.dotnet(real.parent)
        elif real.name in ("uv", "uvx"):
            self._uv(real, command, depth)
        return path

    def _wrapper(self, command: Command, tainted: bool, depth: int) -> None:
        """Follow a shell script's commands. A script from a package or a rib counts as tainted."""
        script = Path(os.path.realpath(command.argv[0]))
        theirs = package_store(script) or any(map(script.is_relative_to, self._launch.own_read))
        if not is_system(script) or script.is_relative_to("/usr/local"):
            tainted = tainted or bool(theirs) or self._inferred.is_tainted(Path(command.argv[0]))
            self._later(list(commands_in(head(script, _MAX_WRAPPER), command)), tainted, depth)

    def _shim_target(self, shim: Path) -> Path | None:
        if shim not in self._shims:
            self._shims[shim] = None
            # The manager runs unconfined, so it is not looked for where a child may write.
            trusted = [folder for folder in self._search if not self._inferred.is_tainted(Path(folder))]
            target = self._shims[shim] = resolve_shim(shim, self._launch, trusted)
            if target and (folder := str(target.parent)) not in self._search:
                # A manager puts it first for the program that it starts, but not for that one's wrapper.
                on_path = self._in_wrapper and str(shim.parent) in self._search
                at = self._search.index(str(shim.parent)) if on_path else 0
                self._search = [*self._search[:at], folder, *self._search[at:]]
        return self._shims[shim]

    def _uv(self, program: Path, command: Command, depth: int) -> None:
        """uvx runs the uv beside it, and that needs a Python: the user's, or one that it installed."""
        self._inferred.add(program.with_name("uv"))
        if python := _which("python3", command):
            self._program(python, command, tainted=False, depth=depth + 1)
        managed = [str(folder) for folder in self._installations.uv_pythons()]
        self._search = [*self._search, *managed] if self._in_wrapper else [*managed, *self._search]


def _interpreter(script: Path, command: Command) -> Path | None:
    first, _, rest = head(script).partition("\n")
    if not first.startswith("#!") or not (words := first[2:].split()):
        return None
    # pip and uv write this when the interpreter's path is too long for `#!`, or has a space.
    if wrapped := re.match(r"'''exec' (?:\"(/[^\"]+)\"|'(/[^']+)'|(/\S+))", rest):
        return Path(wrapped[1] or wrapped[2] or wrapped[3])
    if inner := unwrap(replace(command, argv=tuple(words))):
        return _which(inner.argv[0], inner)
    return command.cwd / words[0]


def _which(name: str, command: Command) -> Path | None:
    folders = [""] if "/" in name else command.env["PATH"].split(":")
    return next(filter(is_program, (command.cwd / folder / name for folder in folders)), None)
