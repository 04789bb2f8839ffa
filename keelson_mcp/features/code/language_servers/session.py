"""One running language server, and the texts that it has been shown.

Servers notice changes on disk late, or never. So each is shown the text of every file that changes, and
is started anew when files come or go.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keelson_mcp.code.languages import language_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code import private_homes
from keelson_mcp.features.code.language_servers.connection import Connection
from keelson_mcp.features.code.language_servers.installed import Program, cache_of
from keelson_mcp.features.code.language_servers.lsp import LspServer
from keelson_mcp.features.code.language_servers.server import Server
from keelson_mcp.features.code.language_servers.tsserver import TsServer
from keelson_mcp.features.code.project_programs import ProjectPrograms

_MOST_CHANGES = 200
"""After more, as after a change of branch, a new start costs less."""


@dataclass(frozen=True)
class DiskState:
    digests: Mapping[str, bytes | None]
    """Of each source file in the server's languages, and of each manifest."""
    stamps: Mapping[Path, int]
    """When each file that matters to it, and that the index does not follow, last changed."""


class Session:
    def __init__(self, server: Server, state: DiskState, ended: asyncio.Future[Refusal]) -> None:
        self.server, self._state, self._ended = server, state, ended
        self._shown: dict[str, int] = {}
        """The hash of each text."""
        self._proposed: set[str] = set()
        """The files whose text in the server may not be that on disk."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, programs: ProjectPrograms, program: Program, state: DiskState
    ) -> AsyncIterator["Session"]:
        await asyncio.to_thread(private_homes.sweep, home := cache_of(programs, program.name))
        launch = programs.launch(
            program.argv,
            program.folder,
            home,
            env=program.env,
            first_on_path=program.first_on_path,
            read=program.read,
            own_read=program.own_read,
        )
        async with Connection.open(programs.core.guardian, replace(launch, hides_env=True)) as connection:
            root, name = programs.workspace.root, program.name
            server: TsServer | LspServer = (
                TsServer(connection, root)
                if name == "tsserver"
                else LspServer(
                    connection, name, root, program.folder, program.options, name == "rust-analyzer"
                )
            )

            async def read() -> Refusal:
                server.peer.close(ending := await connection.read(name, server.receive))
                return ending

            reading = asyncio.create_task(read())
            try:
                await server.start()
                yield cls(server, state, reading)
            finally:
                reading.cancel()
                await asyncio.wait([reading])

    async def loaded(self) -> None:
        """Wait until the server's answers are complete, or raise the reason why it ended."""
        loading = asyncio.create_task(self.server.loaded())
        try:
            either: list[asyncio.Future[Any]] = [loading, self._ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            loading.cancel()
        if self._ended.done():
            raise self._ended.result()

    def outdated(self, state: DiskState) -> set[str] | None:
        """The files that it must be shown to catch up, or None if it must start anew."""
        known = self._state
        if self._ended.done() or state.stamps != known.stamps or state.digests.keys() != known.digests.keys():
            return None
        changed = {path for path, digest in state.digests.items() if digest != known.digests[path]}
        if len(changed) > _MOST_CHANGES or not all(language_of(p) and state.digests[p] for p in changed):
            return None
        return changed | self._proposed

    def catch_up(self, state: DiskState, texts: Mapping[str, str]) -> None:
        """`texts` are those of the `outdated` files."""
        for path, text in texts.items():
            self.show(path, text)
        self._state, self._proposed = state, set()

    def show(self, path: str, text: str) -> None:
        if self._shown.get(path) != hash(text):
            self.server.show(path, text, is_new=path not in self._shown)
            self._shown[path] = hash(text)

    def propose(self, path: str, text: str) -> None:
        """Show it a text that is not on disk. The next `catch_up` takes that back."""
        self._proposed.add(path)
        self.show(path, text)
