"""Runs the SDK's client on a process of the guardian's. One that the SDK started could outlive the host."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace

from copilot import CopilotClient, RuntimeConnection

from keelson_mcp.guardian import Process


class _Client(CopilotClient):
    pipes: SimpleNamespace

    async def _start_cli_server(self) -> None:
        """Use our pipes. The SDK's public alternative is a TCP port, which confined children could reach."""
        self._process = self.pipes


@contextlib.asynccontextmanager
async def client_of(process: Process, folder: Path) -> AsyncIterator[CopilotClient]:
    """However the block is left, the process and its descendants are gone afterwards."""
    with (
        os.fdopen(process.stdin, "wb", 0) as stdin,
        os.fdopen(process.stdout, "rb", 0) as stdout,
        os.fdopen(process.stderr, "rb", 0) as stderr,
    ):
        # With no path the SDK downloads a runtime. The empty mode turns off skills, plugins and memory.
        connection = RuntimeConnection.for_stdio(path=os.devnull)
        client = _Client(connection=connection, mode="empty", base_directory=str(folder))
        client.pipes = SimpleNamespace(stdin=stdin, stdout=stdout, stderr=stderr, terminate=lambda: None)
        try:
            yield client
        finally:
            try:
                await process.stop()  # Stop it first, or the SDK blocks the loop while its readers wait.
            finally:
                await client.force_stop()
