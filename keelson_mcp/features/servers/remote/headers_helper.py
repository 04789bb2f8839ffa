"""Runs an entry's `headers_helper`: a shell command that prints a JSON object of headers."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from keelson_mcp.contract.json import decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.log import ServerLog, Stderr
from keelson_mcp.features.servers.remote.endpoint import Endpoint, is_header_value
from keelson_mcp.guardian import Guardian, Launch
from keelson_mcp.guardian.pipes import read_pipe
from keelson_mcp.settings.servers import check_header_name

TIMEOUT_SECONDS = 30
MAX_OUTPUT_BYTES = 64 * 1024


@dataclass(frozen=True)
class HeadersHelper:
    endpoint: Endpoint
    """With only the entry's own headers."""
    launch: Launch
    guardian: Guardian
    hold_secret: Callable[[str], None]
    log: ServerLog

    async def run(self) -> Endpoint:
        """The endpoint with fresh headers, which override the entry's and are masked from now on."""
        self.endpoint.require_safe_transport()
        stdout, stderr = _Output(), _Output()
        status = await self._execute(stdout, stderr)
        headers = _headers_in(stdout.data)
        for value in (headers or {}).values():
            self.hold_secret(value)
            self.hold_secret(value.rpartition(" ")[2])
        logged = Stderr(self.log)  # Only now, as it may repeat the headers.
        logged.feed(bytes(stderr.data))
        logged.finish()
        if status == 0 and headers is not None:
            return replace(self.endpoint, headers=tuple((dict(self.endpoint.headers) | headers).items()))
        if status is None:
            problem = f"did not end within {TIMEOUT_SECONDS} s"
        else:
            problem = f"exited with {status}" if status else "did not print a JSON object of valid headers"
        raise Refusal(
            "helper_failed",
            "\n".join([f"The headers_helper of the server {self.endpoint.id} {problem}.", *logged.last]),
            f'Run it in {self.launch.cwd}. It should print something like {{"X-Api-Key": "…"}}.',
        )

    async def _execute(self, stdout: "_Output", stderr: "_Output") -> int | None:
        """The exit status, or None if it timed out."""
        process = await self.guardian.spawn(self.launch)
        os.close(process.stdin)
        pipes = os.fdopen(process.stdout, "rb", 0), os.fdopen(process.stderr, "rb", 0)
        try:
            await read_pipe(pipes[0], stdout)
            await read_pipe(pipes[1], stderr)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await asyncio.gather(stdout.closed.wait(), stderr.closed.wait())
                return await process.wait()
        except TimeoutError:
            return None
        finally:
            await process.stop()


class _Output(asyncio.Protocol):
    def __init__(self) -> None:
        self.data = bytearray()
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.data += data[: MAX_OUTPUT_BYTES - len(self.data)]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


def _headers_in(output: bytearray) -> dict[str, str] | None:
    try:
        printed = decode(output)
        if not isinstance(printed, dict) or not all(isinstance(value, str) for value in printed.values()):
            return None
        headers = {check_header_name(name).lower(): value.strip() for name, value in printed.items()}
    except (ValueError, RecursionError):
        return None
    return headers if all(map(is_header_value, headers.values())) else None
