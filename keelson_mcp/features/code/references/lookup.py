"""One call's symbol, with the means to find its uses."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from keelson_mcp.contract.tool import Call
from keelson_mcp.features.code.language_servers.installed import program_for
from keelson_mcp.features.code.language_servers.pool import LanguageServers
from keelson_mcp.features.code.project_programs import ProjectPrograms
from keelson_mcp.features.code.references.meanings import Resolver
from keelson_mcp.features.code.references.sources import Sources, Subject
from keelson_mcp.features.code.services import CodeServices


@dataclass(frozen=True)
class Lookup:
    subject: Subject
    sources: Sources
    _servers: LanguageServers
    _programs: ProjectPrograms

    @classmethod
    async def of(cls, services: CodeServices, call: Call, name: str, path: str) -> "Lookup":
        workspace = await services.workspace(call)
        sources = Sources(services.indexes, workspace)
        programs = ProjectPrograms(services.core, workspace, call.caller.env)
        return cls(await sources.find(name, path), sources, services.language_servers, programs)

    @contextlib.asynccontextmanager
    async def resolver(self) -> AsyncIterator[Resolver]:
        """Raises `Refusal` if there is no language server, or if it fails."""
        subject, sources = self.subject, self.sources
        about = subject.language, subject.path, sources.import_roots
        program = await asyncio.to_thread(program_for, self._programs, *about)
        async with self._servers.use(self._programs, program, sources.digests, sources.texts) as session:
            yield Resolver(session, sources, subject)
