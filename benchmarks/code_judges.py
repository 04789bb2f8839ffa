"""Tools that share no code with the product's language servers, and say what its answers should be."""

import ast
import json
import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from benchmarks.code_packages import NODE_MODULES
from benchmarks.contenders import PEERS

Line = tuple[str, int]
"""A path in the project, and a line number from 1."""
Errors = Counter[tuple[str, int, str]]
"""By path, line and error code. The message is left out, since a rename changes it."""


@dataclass(frozen=True, order=True)
class Symbol:
    path: str
    name: str
    """Qualified within its file."""
    kind: str
    places: tuple[tuple[int, int], ...]
    """The line and column of its name in each of its definitions, such as overloads."""

    @property
    def identifier(self) -> str:
        return self.name.rpartition(".")[2]


class Judge(Protocol):
    def symbols(self) -> list[Symbol]:
        """What the package defines at the top level of a file, and the members of those."""

    def uses(self, symbols: list[Symbol]) -> list[set[Line]]: ...

    def errors(self) -> Errors:
        """Of the whole project, as it is now."""


class PythonJudge:
    """`ast` lists the symbols, pyright finds their uses, and mypy checks the types."""

    def __init__(self, project: Path) -> None:
        self.project = project

    def symbols(self) -> list[Symbol]:
        return _merged(
            symbol for path in sorted(self.project.glob("src/**/*.py")) for symbol in self._in(path)
        )

    def _in(self, path: Path) -> Iterator[Symbol]:
        text = path.read_text(encoding="utf-8")
        lines, seen = text.split("\n"), set()
        for name, kind, line in sorted(_definitions(ast.parse(text)), key=lambda d: d[1] == "attribute"):
            identifier = name.rpartition(".")[2]
            # Only the first `self.x = ...` defines `x`, and only if the class body does not.
            if re.fullmatch(r"_|__\w+__", identifier) or (kind == "attribute" and name in seen):
                continue
            seen.add(name)
            column = re.search(rf"\b{identifier}\b", lines[line - 1]).start()
            yield Symbol(str(path.relative_to(self.project)), name, kind, ((line, column),))

    def uses(self, symbols: list[Symbol]) -> list[set[Line]]:
        # It takes the place of the package's `[tool.pyright]`, which leaves the tests out.
        config = self.project / "pyrightconfig.json"
        settings = {"extraPaths": ["src"], "pythonPlatform": "All", "venvPath": ".", "venv": ".venv"}
        config.write_text(json.dumps(settings))
        command = [NODE_MODULES / ".bin" / "pyright-langserver", "--stdio"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            pyright = Pyright(process, self.project)
            found = [set().union(*(pyright.references(s.path, *at) for at in s.places)) for s in symbols]
            pyright.send(method="exit")
        config.unlink()
        return found

    def errors(self) -> Errors:
        mypy = [PEERS / "code-mypy" / "bin" / "mypy", "--config-file=", "--check-untyped-defs"]
        options = ["--python-executable=.venv/bin/python", f"--cache-dir={self.project.parent / 'mypy'}"]
        done = _run([*mypy, *options, "src", "tests"], self.project, finished=(0, 1))
        return _errors(r"^(.+?):(\d+): error: .*\[([\w-]+)\]$", done)


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, str, int]]:
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.ClassDef(name):
                yield prefix + name, "class", child.lineno
                yield from _definitions(child, f"{prefix}{name}.")
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if not prefix:
                yield name, "function", child.lineno
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                is_property = any("property" in ast.unparse(d) for d in child.decorator_list)
                yield prefix + name, "property" if is_property else "method", child.lineno
                for inner in ast.walk(child) if name == "__init__" else ():
                    match inner:
                        case ast.Attribute(ast.Name("self"), attribute, ast.Store()):
                            yield prefix + attribute, "attribute", inner.lineno
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield prefix + name, "field" if prefix else "variable", child.lineno
            case ast.stmt() | ast.ExceptHandler():
                yield from _definitions(child, prefix)


class Pyright:
    """A client of its own, so that a fault in the product's client cannot reach both sides."""

    def __init__(self, process: subprocess.Popen[bytes], project: Path) -> None:
        self.process, self.project = process, project
        folders = [{"uri": project.as_uri(), "name": project.name}]
        self.request("initialize", rootUri=project.as_uri(), workspaceFolders=folders, capabilities={})
        self.send(method="initialized", params={})
        self.send(method="workspace/didChangeConfiguration", params={"settings": {}})
        # Until it has listed the project's files, it answers from those that it has seen.
        while not re.match(r"Found \d+ source file", self.receive().get("params", {}).get("message", "")):
            pass

    def references(self, path: str, line: int, column: int) -> set[Line]:
        found = self.request(
            "textDocument/references",
            textDocument={"uri": (self.project / path).as_uri()},
            position={"line": line - 1, "character": column},
            context={"includeDeclaration": True},
        )
        root = f"{self.project.as_uri()}/"
        return {
            (place["uri"].removeprefix(root), place["range"]["start"]["line"] + 1)
            for place in found or ()
            if place["uri"].startswith(root) and not place["uri"].startswith(f"{root}.venv/")
        }

    def request(self, method: str, **params: Any) -> Any:
        self.send(id=1, method=method, params=params)
        while "method" in (message := self.receive()):
            pass
        return message["result"]

    def send(self, **message: Any) -> None:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive(self) -> dict[str, Any]:
        length = int(self.process.stdout.readline().removeprefix(b"Content-Length:"))
        self.process.stdout.readline()
        return json.loads(self.process.stdout.read(length))


class TypeScriptJudge:
    """TypeScript 5.9: its compiler API lists the symbols and finds their uses, and `tsc` checks the types."""

    def __init__(self, project: Path) -> None:
        self.project = project

    def symbols(self) -> list[Symbol]:
        rows = self._ask("symbols")
        return _merged(Symbol(path, name, kind, ((line, column),)) for path, name, kind, line, column in rows)

    def uses(self, symbols: list[Symbol]) -> list[set[Line]]:
        answers = self._ask("uses", [(symbol.path, symbol.places) for symbol in symbols])
        return [{(path, line) for path, line in lines} for lines in answers]

    def errors(self) -> Errors:
        tsc = [NODE_MODULES / ".bin" / "tsc", "--pretty", "false", "--incremental", "--tsBuildInfoFile"]
        done = _run([*tsc, self.project.parent / "tsbuildinfo"], self.project, finished=(0, 1, 2))
        return _errors(r"^(.+?)\((\d+),\d+\): error (TS\d+)", done)

    def _ask(self, question: str, input: object = None) -> Any:
        command = ["node", Path(__file__).with_name("code_judge.cjs"), NODE_MODULES / "typescript", question]
        return json.loads(_run(command, self.project, input=json.dumps(input)).stdout)


def _merged(symbols: Iterable[Symbol]) -> list[Symbol]:
    """Definitions of one name in one file are one symbol."""
    found: dict[tuple[str, str], Symbol] = {}
    for symbol in symbols:
        if first := found.get(key := (symbol.path, symbol.name)):
            symbol = replace(first, places=first.places + symbol.places)
        found[key] = symbol
    return sorted(found.values())


def _run(
    command: list[str | Path], project: Path, input: str = "", finished: tuple[int, ...] = (0,)
) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, cwd=project, input=input, capture_output=True, encoding="utf-8")
    assert done.returncode in finished, f"{command[0]} exited {done.returncode}: {done.stdout}{done.stderr}"
    return done


def _errors(pattern: str, done: subprocess.CompletedProcess[str]) -> Errors:
    found = re.findall(pattern, done.stdout, re.MULTILINE)
    assert found or done.returncode == 0, f"{done.args[0]} failed, naming no line: {done.stdout}{done.stderr}"
    return Counter((path, int(line), code) for path, line, code in found)
