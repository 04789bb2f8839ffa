"""The languages that ribs declare, for the editor and the index. Their grammars run in the ribs."""

import asyncio
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from keelson_mcp.code.files.text import Encoding, decode, plain, shown
from keelson_mcp.code.languages.registry import suffix_of
from keelson_mcp.code.languages.syntax import SyntaxChecker, has_syntax
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.code_checks import Diagnostic, SourceFile
from keelson_mcp.contract.grammar import TaggedFile
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import tags_hook
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.tools.rib_source import RibSource

_MAX_MESSAGE = 300


@dataclass(frozen=True)
class RibLanguage:
    id: str
    rib: RibSource
    core: Core = field(compare=False)

    @property
    def parser(self) -> str:
        """It changes whenever the rib's code may have."""
        return f"{self.rib.id} {self.rib.version} {self.id}"

    @property
    def suffixes(self) -> tuple[str, ...]:
        """As the rib spells them, such as `.R`."""
        return self.rib.manifest.languages[self.id].suffixes

    async def file_errors(self, name: str, data: bytes) -> list[tuple[str, str]]:
        """Each syntax error's message and source line."""
        file = SourceFile(name, self.id, await asyncio.to_thread(_text, data))
        try:
            hook = self.rib.manifest.languages[self.id].hook
            found: list[Diagnostic] = await self._ask(hook, {"file": asdict(file)}, list[Diagnostic])
        except Refusal as refusal:
            message = f"The rib {self.rib.id} could not check the syntax of {name}, so no file is changed."
            remedy = f"See `keelson-mcp logs {self.rib.id}`, and update or remove the rib."
            raise Refusal("parser_failed", f"{message} {refusal.message}", remedy) from None
        return [(f"Line {e.line}: {e.message[:_MAX_MESSAGE]}", e.evidence[:_MAX_MESSAGE]) for e in found]

    async def tagged(self, texts: list[str]) -> list[TaggedFile]:
        files: list[TaggedFile] = await self._ask(tags_hook(self.id), {"texts": texts}, list[TaggedFile])
        if len(files) != len(texts):
            raise Refusal("bad_output", f"It was given {len(texts)} files, and reported on {len(files)}.")
        return files

    async def _ask(self, name: str, arguments: Json, returns: type) -> Any:
        """The host is the caller, since indexing outlasts the call that starts it."""
        hook, caller = self.rib.hook(name), Caller("host", "code", None, self.core.env)
        try:
            result = await self.core.executor.call(Call(hook.spec.name, arguments, caller), hook)
            return await asyncio.to_thread(_adapter(returns).validate_python, result.get("structuredContent"))
        except (ValidationError, RpcError):
            raise Refusal("bad_output", "Its answer is not of the declared type.") from None


def _text(data: bytes) -> str:
    text, _ = decode(data) or ("", Encoding())
    return shown(plain(text))


@cache
def _adapter(returns: type) -> TypeAdapter[Any]:
    return TypeAdapter(returns)


class RibLanguages:
    """It looks at the ribs each time, as they come and go while the host runs."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def by_suffix(self) -> dict[str, RibLanguage]:
        """A built-in suffix is no rib's. Of two ribs with one suffix, the first by id has it."""
        return {
            suffix.lower(): RibLanguage(name, rib, self._core)
            for _, rib in sorted(self._core.registry.ribs().items(), reverse=True)
            for name, language in rib.manifest.languages.items()
            for suffix in language.suffixes
            if not has_syntax(f"file{suffix}")
        }

    def checker(self, name: str) -> SyntaxChecker | None:
        language = self.by_suffix().get(suffix_of(name))
        return language.file_errors if language else None
