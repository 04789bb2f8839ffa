"""Runs a project's own ruff, mypy, eslint and tsc with its own config, and parses their output."""

import asyncio
import configparser
import contextlib
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from keelson_mcp.code.languages.javascript import JAVASCRIPT, TYPESCRIPT
from keelson_mcp.code.languages.python import PYTHON
from keelson_mcp.contract.code_checks import MAX_EVIDENCE, Diagnostic
from keelson_mcp.contract.json import decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.checks.check import Check, CheckAdvice, Found, Subject, as_check_failure
from keelson_mcp.features.code.checks.run_linter import Output

_FILES_AT_ONCE = 2000
_MYPY = re.compile(r"(.+?):(\d+)(?::(\d+):(\d+):(\d+))?: error: (.*?)(?:  \[([\w-]+)\])?$", re.MULTILINE)
_TSC = re.compile(r"^(?:(.+)\((\d+),(\d+)\): )?error (TS\d+): (.*(?:\n  .*)*)", re.MULTILINE)
_TSC_UNBUILT = "TS6305"


@dataclass(frozen=True, eq=False)
class _LinterRun:
    """One tool in one folder that holds a config for it."""

    name: str
    subject: Subject
    folder: Path
    """Relative to the project's root."""
    config: str | None

    @property
    def cwd(self) -> Path:
        return self.subject.workspace.root / self.folder

    @property
    def cache(self) -> Path:
        return (
            self.subject.runner.home / self.name / ("then" if self.subject.is_copy else "now") / self.folder
        )

    @cached_property
    def _installed(self) -> list[Path]:
        """A copy has no programs, and uses the checkout's."""
        return self.subject.runner.installed(self.folder)

    @property
    def python(self) -> Path | None:
        return next((bin / "python" for bin in self._installed if os.path.lexists(bin / "python")), None)

    def _program(self) -> str:
        if program := self.subject.runner.find(self.name, self._installed):
            return program
        message = f"{self.name} is not in the project's .venv, venv or node_modules, nor on the PATH."
        raise Refusal("tool_missing", message, "Install it, or leave it out of `checks`.")

    async def __call__(self, *arguments: str, env: Mapping[str, str] | None = None) -> Output:
        program = await asyncio.to_thread(self._program)
        copy = (self.subject.workspace.root,) if self.subject.is_copy else ()
        return await self.subject.runner.run(
            (program, *arguments), self.cwd, env=env, first_on_path=self._installed, own_read=copy
        )

    def path(self, shown: str) -> str:
        return os.path.relpath(self.cwd / shown, self.subject.workspace.root)

    def batches(self, files: list[str]) -> Iterator[list[str]]:
        """The `./` prefix keeps a file name from being read as an option."""
        named = [f"./{Path(file).relative_to(self.folder)}" for file in files]
        return (named[at : at + _FILES_AT_ONCE] for at in range(0, len(named), _FILES_AT_ONCE))


@contextlib.contextmanager
def _collecting(output: Output, *statuses: int) -> Iterator[list[Diagnostic]]:
    """Collect findings. A failing exit status with no findings in the output is a failure of the tool."""
    found: list[Diagnostic] = []
    if output.status not in statuses:
        raise output.failure()
    try:
        yield found
    except (ValueError, LookupError, TypeError, AttributeError):
        raise output.failure("gave output that cannot be read") from None
    if output.status and not found:
        raise output.failure()


def _parsed(output: Output) -> list[Any]:
    if not isinstance(value := decode(output.stdout), list):
        raise TypeError
    return value


def _range(*numbers: int | str | None) -> tuple[int, int, int, int]:
    """What a tool leaves out is 0, and `_completed` fills it in."""
    line, column, end_line, end_column = (int(number or 0) for number in numbers)
    return line, column, end_line, end_column


async def _ruff(run: _LinterRun, files: list[str]) -> AsyncIterator[list[Diagnostic]]:
    flags = ("--output-format=json", "--no-fix", "--no-fix-only", "--force-exclude", "--no-cache")
    for batch in run.batches(files):
        output = await run("check", *flags, *batch)
        if "Failed to lint" in output.stderr:
            raise output.failure("could not read a file")
        with _collecting(output, 0, 1) as found:
            for each in _parsed(output):
                start, end = each["location"], each["end_location"]
                place = _range(start["row"], start["column"], end["row"], end["column"])
                rule = each["code"] or "syntax"
                found.append(Diagnostic(run.path(each["filename"]), *place, rule, each["message"], ""))
        yield found


async def _mypy(run: _LinterRun, files: list[str]) -> AsyncIterator[list[Diagnostic]]:
    flags = "--show-error-end --show-error-codes --no-pretty --no-color-output --error-summary"
    arguments = [*flags.split(), f"--cache-dir={run.cache}", f"--config-file={run.config or ''}"]
    arguments += [f"--python-executable={run.python}"] if run.python else []
    arguments += [] if await asyncio.to_thread(_names_its_sources, run) else ["."]
    output = await run(*arguments, env={"MYPYPATH": ":".join(await asyncio.to_thread(_editable, run))})
    # Status 2 includes a syntax error, at which mypy stops and checks nothing else.
    with _collecting(output, 0, 1) as found:
        if not re.search(r"^(Success: |Found \d+ error)", output.stdout, re.MULTILINE):
            raise ValueError
        for each in filter(None, map(_MYPY.match, output.stdout.split("\n"))):
            line, column, end_line, last = _range(*each.groups()[1:5])
            place = line, column, end_line, last + 1
            found.append(Diagnostic(run.path(each[1]), *place, each[7] or "mypy", each[6], ""))
    yield found


def _names_its_sources(run: _LinterRun) -> bool:
    """mypy would go on without a config that it cannot parse, and pass what that forbids."""
    if run.config is None:
        return False
    text = "\n".join(run.subject.lines(path := str(run.folder / run.config)))
    try:
        if run.config.endswith(".toml"):
            keys = tomllib.loads(text).get("tool", {}).get("mypy", {})
        else:
            (parser := configparser.RawConfigParser()).read_string(text)
            keys = parser.options("mypy")
    except (ValueError, configparser.Error) as error:
        raise Refusal("check_failed", f"mypy cannot use {path}: {error}.", "Correct it.") from None
    return not {"files", "packages", "modules"}.isdisjoint(keys)


def _editable(run: _LinterRun) -> list[str]:
    """For a copy, its own folders in place of those that the venv has installed from the checkout."""
    checkout, copy = run.subject.runner.workspace, run.subject.workspace.root
    named: list[Path] = []
    if run.python and run.subject.is_copy:
        for file in run.python.parent.parent.glob("lib/*/site-packages/*.pth"):
            with contextlib.suppress(Refusal):  # A venv that is a link to some other place.
                named += map(Path, os.fsdecode(checkout.read(file)).splitlines())
    return [str(copy / p.relative_to(checkout.root)) for p in named if p.is_relative_to(checkout.root)]


async def _eslint(run: _LinterRun, files: list[str]) -> AsyncIterator[list[Diagnostic]]:
    for batch in run.batches(files):
        # It deletes its cache file when it is told to keep none.
        output = await run("--format=json", f"--cache-location={run.cache}.json", *batch)
        with _collecting(output, 0, 1) as found:
            for file in _parsed(output):
                # A message with no place says that the config leaves this file out.
                for each in (m for m in file["messages"] if m.get("line") or m["severity"] == 2):
                    place = _range(*map(each.get, ("line", "column", "endLine", "endColumn")))
                    kind = Diagnostic if each["severity"] == 2 else CheckAdvice
                    rule = each.get("ruleId") or ("syntax" if each.get("fatal") else "eslint")
                    found.append(kind(run.path(file["filePath"]), *place, rule, each["message"], ""))
        yield found


async def _tsc(run: _LinterRun, files: list[str]) -> AsyncIterator[list[Diagnostic]]:
    """A config may only refer to others, as Vite's does, and then checks nothing by itself."""
    configs = ["tsconfig.json"]
    for config in configs:
        with _collecting(shown := await run("--project", f"./{config}", "--showConfig"), 0):
            settings = decode(shown.stdout)
            for reference in settings.get("references", ()):
                path = os.path.normpath(os.path.join(os.path.dirname(config), reference["path"]))
                path = path if path.endswith(".json") else os.path.normpath(f"{path}/tsconfig.json")
                configs += [path] if path not in configs else []
        if len(configs) > 1 and not settings.get("files"):
            continue
        flags = "--noEmit --emitDeclarationOnly false --pretty false --incremental --tsBuildInfoFile"
        output = await run("--project", f"./{config}", *flags.split(), f"{run.cache}/{configs.index(config)}")
        with _collecting(output, 0, 1, 2) as found:
            for each in _TSC.finditer(output.stdout):
                if not each[1] or each[1].endswith(".json") or each[4] == _TSC_UNBUILT:
                    raise output.failure(f"cannot use {run.folder / config}")
                found.append(
                    Diagnostic(run.path(each[1]), *_range(each[2], each[3], 0, 0), each[4], each[5], "")
                )
        yield found


@dataclass(frozen=True)
class Adapter:
    name: str
    suffixes: tuple[str, ...]
    configs: Mapping[str, str]
    """The names of its config files, in its own order, each with a pattern that the file must hold."""
    read: Callable[[_LinterRun, list[str]], AsyncIterator[list[Diagnostic]]]
    column_units: str
    """The encoding whose code units its columns count."""
    cross_file: bool = False

    @property
    def check(self) -> Check:
        return Check(self.name, self.suffixes, True, self._run, self.cross_file, self._configured)

    def _groups(self, subject: Subject, files: list[str]) -> dict[_LinterRun, list[str]]:
        """The files by the nearest config above them."""

        @cache
        def nearest(folder: Path) -> tuple[Path, str | None]:
            for name, pattern in self.configs.items():
                if os.path.isfile(subject.workspace.root / folder / name) and (
                    not pattern or any(re.match(pattern, line) for line in subject.lines(str(folder / name)))
                ):
                    return folder, name
            return nearest(folder.parent) if folder.parts else (folder, None)

        groups = defaultdict(list)
        for file in files:
            groups[nearest(Path(file).parent)].append(file)
        return {_LinterRun(self.name, subject, *place): members for place, members in groups.items()}

    def _configured(self, subject: Subject, files: list[str]) -> list[str]:
        return [file for run, group in self._groups(subject, files).items() if run.config for file in group]

    async def _run(self, subject: Subject, files: list[str]) -> Found:
        found: list[Diagnostic | Refusal] = []
        for run, group in (await asyncio.to_thread(self._groups, subject, files)).items():
            wanted = set(group)
            try:
                async for batch in self.read(run, group):
                    own = [each for each in dict.fromkeys(batch) if each.path in wanted]
                    found += await asyncio.to_thread(self._completed, subject, own)
            except Refusal as refusal:
                found.append(as_check_failure(refusal))
        return list(dict.fromkeys(found))

    def _completed(self, subject: Subject, found: list[Diagnostic]) -> list[Diagnostic]:
        """Add evidence, count columns in characters, and end an open range at the end of its word."""
        lines, unit, completed = cache(subject.lines), len(" ".encode(self.column_units)), []

        def text(path: str, line: int) -> str:
            return "".join(lines(path)[line - 1 : line]).rstrip("\r")

        def characters(source: str, column: int) -> int:
            before = source.encode(self.column_units)[: max(column - 1, 0) * unit]
            return len(before.decode(self.column_units, "ignore")) + 1

        for each in found:
            source = text(each.path, line := max(each.line, 1))
            column = characters(source, each.column)
            if each.end_line:
                end = each.end_line, characters(text(each.path, each.end_line), each.end_column)
            else:
                end = line, column + max(len(re.split(r"[^\w$]", source[column - 1 :], maxsplit=1)[0]), 1)
            evidence = source[max(column - MAX_EVIDENCE // 2, 0) :][:MAX_EVIDENCE].strip()
            completed.append(
                replace(each, line=line, column=column, end_line=end[0], end_column=end[1], evidence=evidence)
            )
        return completed


_ESLINT_CONFIGS = [
    *(f"eslint.config.{suffix}" for suffix in ("js", "mjs", "cjs", "ts", "mts", "cts")),
    *(f".eslintrc{suffix}" for suffix in (".js", ".cjs", ".yaml", ".yml", ".json", "")),
]
_SCRIPTS = JAVASCRIPT.suffixes + TYPESCRIPT.suffixes
ADAPTERS = (
    Adapter(
        "ruff",
        PYTHON.suffixes,
        {".ruff.toml": "", "ruff.toml": "", "pyproject.toml": r"\s*\[+\s*tool\.ruff\b"},
        _ruff,
        "utf-32-le",
    ),
    Adapter(
        "mypy",
        PYTHON.suffixes,
        {
            "mypy.ini": "",
            ".mypy.ini": "",
            "pyproject.toml": r"\s*\[+\s*tool\.mypy\b",
            "setup.cfg": r"\[mypy\]",
        },
        _mypy,
        "utf-32-le",
        cross_file=True,
    ),
    Adapter(
        "eslint",
        _SCRIPTS,
        dict.fromkeys(_ESLINT_CONFIGS, "") | {"package.json": r'.*"eslintConfig"\s*:'},
        _eslint,
        "utf-16-le",
    ),
    Adapter("tsc", _SCRIPTS, {"tsconfig.json": ""}, _tsc, "utf-16-le", cross_file=True),
)
