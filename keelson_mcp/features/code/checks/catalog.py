"""Lists the available checks: the built-in ones, the linter adapters, and those that ribs declare."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, partial

from pydantic import TypeAdapter, ValidationError

from keelson_mcp.code.languages import LANGUAGES
from keelson_mcp.code.languages.registry import suffix_of
from keelson_mcp.code.languages.workers import Workers
from keelson_mcp.contract.code_checks import Diagnostic, SourceFile
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Tool
from keelson_mcp.features.code.checks import cycles, syntax_checks
from keelson_mcp.features.code.checks.adapters import ADAPTERS
from keelson_mcp.features.code.checks.check import Check, Found, Subject, as_check_failure
from keelson_mcp.features.code.services import CodeServices
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.rib_source import RibSource

_BATCH = 32
_SUFFIXES = {language.id: language.suffixes for language in LANGUAGES}
_ALL = tuple(suffix for language in syntax_checks.PACKS for suffix in language.suffixes)


def catalog(services: CodeServices, call: Call) -> list[Check]:
    """Several may share an id, as each language of a rib has a `syntax` of its own."""
    core, in_workers = services.core, partial(_in_workers, services.workers)
    return [
        Check("syntax", _ALL, True, partial(in_workers, syntax_checks.syntax)),
        Check(
            "import-cycle",
            _ALL,
            False,
            partial(cycles.find, services.indexes),
            configured=cycles.by_default,
            condense=cycles.once_each,
        ),
        Check("swallowed-error", _ALL, False, partial(in_workers, syntax_checks.swallowed_error)),
        Check("complexity", _ALL, False, partial(in_workers, syntax_checks.complexity)),
        *(adapter.check for adapter in ADAPTERS),
        *(check for rib in core.registry.ribs().values() for check in _of_rib(rib, core.executor, call)),
    ]


async def _in_workers(
    workers: Workers, function: Callable[[str, bytes], list[Diagnostic]], subject: Subject, files: list[str]
) -> Found:
    found: list[Diagnostic | Refusal] = []

    def read(batch: list[str]) -> list[tuple[str, bytes]]:
        sources = []
        for path in batch:
            try:
                sources.append((path, subject.workspace.read(path)))
            except Refusal as refusal:
                found.append(refusal)
        return sources

    for at in range(0, len(files), _BATCH):
        sources = await asyncio.to_thread(read, files[at : at + _BATCH])
        for (path, _), answer in zip(sources, await workers.each(function, sources), strict=True):
            if not isinstance(answer, Refusal):
                found += answer
            elif answer.code == "parser_failed":
                found.append(Refusal(answer.code, f"{path}: {answer.message}", "Choose other `paths`."))
            else:
                found.append(answer)
    return found


def _of_rib(rib: RibSource, executor: Executor, call: Call) -> Iterator[Check]:
    manifest = rib.manifest
    known = _SUFFIXES | {name: language.suffixes for name, language in manifest.languages.items()}

    def check(id: str, hook: str, names: tuple[str, ...], hard: bool) -> Check:
        languages = {suffix.lower(): name for name in names for suffix in known[name]}
        return Check(id, tuple(languages), hard, partial(_in_rib, executor, rib.hook(hook), call, languages))

    for name, language in manifest.languages.items():
        yield check("syntax", language.hook, (name,), True)
    for name, entry in manifest.checks.items():
        yield check(f"{rib.id}.{name}", entry.hook, entry.languages, entry.hard)


async def _in_rib(
    executor: Executor, hook: Tool, call: Call, languages: dict[str, str], subject: Subject, files: list[str]
) -> Found:
    """Stops at the first refusal, since a rib that hangs or dies would do so for every file."""
    found: list[Diagnostic | Refusal] = []
    for path in files:
        try:
            text = "\n".join(await asyncio.to_thread(subject.lines, path))
            file = SourceFile(path, languages[suffix_of(path)], text)
            result = await executor.call(call.nested(hook.spec.name, {"file": asdict(file)}), hook)
            found += _diagnostics(result, file)
        except Refusal as refusal:
            return [
                *found,
                as_check_failure(Refusal(refusal.code, f"{path}: {refusal.message}", refusal.remedy)),
            ]
    return found


@cache
def _adapter() -> TypeAdapter[list[Diagnostic]]:
    return TypeAdapter(list[Diagnostic])


def _diagnostics(result: Json, file: SourceFile) -> list[Diagnostic]:
    with contextlib.suppress(ValidationError):
        found = _adapter().validate_python(result.get("structuredContent"))
        if all(
            each.path == file.path
            and each.rule.strip()
            and (1, 1) <= (each.line, each.column) <= (each.end_line, each.end_column)
            for each in found
        ):
            return found
    message = "The rib gave something other than diagnostics of this file, each with a range and a rule."
    raise Refusal("bad_output", message, "This is a fault in the rib.")
