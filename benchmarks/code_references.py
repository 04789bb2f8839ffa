"""Scores `symbol` and `rename` on published packages, through a real host, against independent tools.

    scripts/bench code_references [--only click] [--disagreements]

The symbols come from the judge's list, in a seeded order: top-level definitions and their members,
without Python's `__special__` names. A symbol that the product refuses has all of its uses missed.

Recall and precision count the lines in `callers`. Those in `via_overrides` and `unresolved` are scored apart.
Python's judge is pyright, and TypeScript's is the 5.9 compiler API. Where the project has TypeScript 5.9 too,
server and judge are one program, so that run tests only our side.

A line that defines the symbol is no use of it. Nor is one that defines a member of the same name, such as an
override: both sides lose those lines. Calls of overrides count as each judge has them. For pyright, a call
uses only the method that its receiver's type has. For TypeScript, it also uses those that the method
overrides or implements, and those that override it.

Then the symbols that have a use are renamed in turn, each undone before the next, until 20 renames
were made. mypy or tsc 5.9 checks the whole project after each. Refusals are counted apart. A type checker
does not see every break, so renames that leave the old name on a line of the judge's are counted too, and
a Python package's own tests are run. A rename that is refused for likely uses is repeated with
`unresolved = "rename"`, without a look at them.
"""

import argparse
import json
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.code_judges import Errors, Judge, Line, PythonJudge, Symbol, TypeScriptJudge
from benchmarks.code_packages import failing_tests, python_package, typescript_package
from benchmarks.contenders import START_SECONDS, Scratch, proportional_kb, scratch
from benchmarks.rounds import machine, number, table
from tests.support.wire import Wire, text_of

PACKAGES: dict[str, tuple[Callable[[Path], None], Callable[[Path], Judge]]] = {
    "click": (partial(python_package, "click"), PythonJudge),
    "jinja2": (partial(python_package, "jinja2"), PythonJudge),
    "ky": (partial(typescript_package, "ky", 7), TypeScriptJudge),
    "rxjs": (partial(typescript_package, "rxjs", 7), TypeScriptJudge),
    "ky-on-5.9": (partial(typescript_package, "ky", 5), TypeScriptJudge),
}
LISTS = ("callers", "via_overrides", "unresolved")


class Refused(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {' '.join(message.split())}")
        self.code = code


@dataclass
class Score:
    symbols: int = 0
    expected: int = 0
    listed: Counter[str] = field(default_factory=Counter)
    """How many lines each of the answer's lists had."""
    agreed: Counter[str] = field(default_factory=Counter)
    """How many of those the judge has."""
    unanswered: Counter[str] = field(default_factory=Counter)
    bases: Counter[str] = field(default_factory=Counter)
    """By the first sentence of `basis`."""
    seconds: list[float] = field(default_factory=list)
    server_mb: float = 0
    renamed: int = 0
    broken: int = 0
    incomplete: int = 0
    confirmed: int = 0
    failing: int | None = None
    """Renames after which the package's own tests fail, if it has any."""
    refused: Counter[str] = field(default_factory=Counter)


@dataclass
class Trial:
    """One package, with a client of the host that works in it."""

    project: Path
    wire: Wire
    judge: Judge
    verbose: bool
    score: Score = field(default_factory=Score)

    def references(self, symbol: Symbol, expected: set[Line], definitions: set[Line]) -> None:
        self.score.symbols += 1
        self.score.expected += len(expected)
        began = time.perf_counter()
        try:
            pages = list(self._pages(symbol))
        except Refused as refused:
            self.score.unanswered[refused.code] += 1
            self._show(symbol, f"not answered, with {len(expected)} uses: {refused}")
            return
        self.score.seconds.append(time.perf_counter() - began)
        self.score.bases[pages[0]["basis"].split(". ")[0].removesuffix(".")] += 1
        found = {(use["path"], use["line"]): key for p in pages for key in LISTS for use in p.get(key, ())}
        for line in sorted((found.keys() | expected) - definitions):
            key, is_use = found.get(line, "no list"), line in expected
            self.score.listed[key] += 1
            self.score.agreed[key] += is_use
            if (key == "callers") != is_use:
                self._show(symbol, f"{'missed' if is_use else 'extra'}, in {key}: {self._quoted(line)}")

    def _pages(self, symbol: Symbol) -> Iterator[dict[str, Any]]:
        offset = 0
        while offset is not None:
            page = json.loads(self._call("symbol", name=symbol.name, path=symbol.path, offset=offset))
            yield page
            offset = page.get("next_offset")

    def renames(self, uses: dict[Symbol, set[Line]], count: int) -> None:
        old_errors, old_sources = self.judge.errors(), self._sources()
        old_failures = failing_tests(self.project) if (self.project / "tests").is_dir() else None
        for symbol, lines in uses.items():
            if self.score.renamed == count:
                return
            new_name = f"{symbol.identifier}Renamed"
            try:
                done = self._rename(name=symbol.name, path=symbol.path, new_name=new_name)
            except Refused as refused:
                self.score.refused[refused.code] += 1
                self._show(symbol, f"rename refused: {refused}")
                continue
            self._judge_rename(symbol, lines, new_name, self.judge.errors() - old_errors)
            if old_failures is not None:
                failures = failing_tests(self.project) - old_failures
                self.score.failing = (self.score.failing or 0) + bool(failures)
                for test in sorted(failures)[:3]:
                    self._show(symbol, f"test fails: {test}")
            self._call("undo", id=done.removeprefix("id: ").split()[0])
            assert self._sources() == old_sources, f"Undo did not restore the files of {symbol.name}."

    def _rename(self, **arguments: str) -> str:
        try:
            return self._call("rename", **arguments)
        except Refused as refused:
            if refused.code != "unresolved_uses":
                raise
            self.score.confirmed += 1
            return self._call("rename", **arguments, unresolved="rename")

    def _judge_rename(self, symbol: Symbol, uses: set[Line], new_name: str, new_errors: Errors) -> None:
        lines = sorted(uses | {(symbol.path, line) for line, _ in symbol.places})
        left = [at for at in lines if symbol.identifier in (text := self._text(at)) and new_name not in text]
        self.score.renamed += 1
        self.score.broken += bool(new_errors)
        self.score.incomplete += bool(left)
        self._show(symbol, f"renamed to {new_name}")
        for line in left:
            self._show(symbol, f"rename left: {self._quoted(line)}")
        for path, row, code in new_errors:
            self._show(symbol, f"new error {code}: {self._quoted((path, row))}")

    def _call(self, tool: str, **arguments: object) -> str:
        params = {"name": f"mcp__code__{tool}", "arguments": arguments}
        result = self.wire.request("tools/call", params, START_SECONDS)
        if result.get("isError"):
            raise Refused(result["_meta"]["keelson/refusal"]["code"], text_of(result))
        return text_of(result)

    def _sources(self) -> dict[Path, bytes]:
        folders = (self.project / name for name in ("src", "source", "tests"))
        return {path: path.read_bytes() for top in folders for path in top.rglob("*") if path.is_file()}

    def _text(self, line: Line) -> str:
        return (self.project / line[0]).read_text(encoding="utf-8").split("\n")[line[1] - 1]

    def _quoted(self, line: Line) -> str:
        return f"{line[0]}:{line[1]}: {self._text(line).strip()}"

    def _show(self, symbol: Symbol, what: str) -> None:
        if self.verbose:
            print(f"- {symbol.kind} {symbol.name} in {symbol.path}: {what}", flush=True)


def definition_lines(symbol: Symbol, everything: list[Symbol]) -> set[Line]:
    namesakes = [s for s in everything if "." in s.name and s.identifier == symbol.identifier]
    return {(s.path, line) for s in (namesakes if "." in symbol.name else [symbol]) for line, _ in s.places}


def server_mb(place: Scratch) -> float:
    """Of the host's descendants that are not Python, which leaves the language server."""
    programs = {pid: Path(os.path.realpath(f"/proc/{pid}/exe")).name for pid in place.pids()}
    return sum(proportional_kb(pid) for pid, name in programs.items() if not name.startswith("python")) / 1024


def measure(package: str, options: argparse.Namespace) -> Score:
    lay_out, judge_of = PACKAGES[package]
    with scratch({}) as place:
        lay_out(place.project)
        judge = judge_of(place.project)
        everything = judge.symbols()
        sample = random.Random(options.seed).sample(
            everything, min(options.symbols or len(everything), len(everything))
        )
        judged = judge.uses(sample)
        trial, in_use = Trial(place.project, place.connect(), judge, options.disagreements), {}
        trial.wire.tools()
        for symbol, lines in zip(sample, judged, strict=True):
            definitions = definition_lines(symbol, everything)
            if uses := lines - definitions:
                in_use[symbol] = uses
            trial.references(symbol, uses, definitions)
        trial.score.server_mb = server_mb(place)
        if options.renames:
            trial.renames(in_use, options.renames)
        return trial.score


def report(scores: dict[str, Score]) -> None:
    print(f"\n{machine()}. Load average: {os.getloadavg()[0]:.1f}.")
    rows = {package: _figures(score) for package, score in scores.items()}
    print()
    table(["", *rows], ([label, *(row[label] for row in rows.values())] for label in rows[next(iter(rows))]))
    print()
    for package, score in scores.items():
        for basis, count in score.bases.most_common():
            print(f"- {package}, {count} answers: {basis}")


def _figures(score: Score) -> dict[str, str]:
    agreed, listed = score.agreed, score.listed
    return {
        "symbols": str(score.symbols),
        "not answered": _by_code(score.unanswered),
        "recall": _share(agreed["callers"], score.expected),
        "precision": _share(agreed["callers"], listed["callers"]),
        "recall of all three lists": _share(sum(agreed[key] for key in LISTS), score.expected),
        **{f"`{key}` that the judge has": _share(agreed[key], listed[key]) for key in LISTS[1:]},
        "renames with no new error": f"{score.renamed - score.broken} of {score.renamed}",
        "renames that left no use": f"{score.renamed - score.incomplete} of {score.renamed}",
        "renames after which its tests pass": "no tests"
        if score.failing is None
        else f"{score.renamed - score.failing} of {score.renamed}",
        "renames that needed `unresolved`": str(score.confirmed),
        "renames refused": _by_code(score.refused),
        "first answer, with indexing, s": number(score.seconds[0], 2),
        "later answer, median, ms": number(statistics.median(score.seconds[1:] or score.seconds) * 1e3, 2),
        "language server, MB": number(score.server_mb),
    }


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%} ({part:,} of {whole:,})" if whole else "none"


def _by_code(counts: Counter[str]) -> str:
    return ", ".join(f"{count} `{code}`" for code, count in counts.most_common()) or "0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=PACKAGES, help="may be repeated; default: all")
    parser.add_argument("--symbols", type=int, help="a sample of each package; default: all")
    parser.add_argument("--renames", type=int, default=20, help="for each package; default: 20")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--disagreements", action="store_true", help="print each one, and each rename")
    options = parser.parse_args()
    if (options.symbols is not None and options.symbols < 1) or options.renames < 0:
        parser.error("--symbols must be 1 or more, and --renames 0 or more")
    report({package: measure(package, options) for package in options.only or PACKAGES})


if __name__ == "__main__":
    main()
