"""Runs a linter to its end, and collects what it prints."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.project_programs import ProjectPrograms
from keelson_mcp.guardian.pipes import read_pipe

SECONDS = 300
MAX_OUTPUT_BYTES = 64 << 20


@dataclass(frozen=True)
class Output:
    program: str
    status: int
    stdout: str
    stderr: str
    denied: str = ""

    def failure(self, cause: str = "") -> Refusal:
        ending = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with {self.status}"
        printed = f"{self.stdout.strip()[:700]}\n{self.stderr.strip()[:700]}\n{self.denied}".strip()
        message = f"{self.program} {cause or ending}" + (f":\n{printed}" if printed else ".")
        return Refusal("check_failed", message, "It ran with the project read-only, and no network.")


@dataclass(frozen=True)
class LinterRunner(ProjectPrograms):
    @property
    def cache(self) -> Path:
        return self.core.home.root / "caches" / f"checks-{self.workspace.key}"

    @property
    def home(self) -> Path:
        return self.cache / "home"

    async def run(
        self,
        argv: Sequence[str],
        cwd: Path,
        *,
        env: Mapping[str, str] | None = None,
        first_on_path: Sequence[Path] = (),
        own_read: tuple[Path, ...] = (),
        own_write: tuple[Path, ...] = (),
    ) -> Output:
        name = os.path.basename(argv[0])
        launch = self.launch(
            argv,
            cwd,
            self.home,
            env=env or {},
            first_on_path=first_on_path,
            own_read=own_read,
            own_write=own_write,
        )
        process = await self.core.guardian.spawn(launch)
        os.close(process.stdin)
        streams = [asyncio.create_task(_drain(fd, name)) for fd in (process.stdout, process.stderr)]
        try:
            async with asyncio.timeout(SECONDS):
                stdout, stderr = await asyncio.gather(*streams)
                status = await process.wait()
                return Output(name, status, stdout, stderr, process.denied(failed=True))
        except TimeoutError:
            message = f"{name} had not finished after {SECONDS:g} s."
            raise Refusal("timeout", message, "Name fewer `paths`, or leave it out of `checks`.") from None
        finally:
            await process.stop(0)
            await asyncio.gather(*streams, return_exceptions=True)


async def _drain(fd: int, name: str) -> str:
    reader, data = asyncio.StreamReader(), bytearray()
    pipe = await read_pipe(os.fdopen(fd, "rb", 0), asyncio.StreamReaderProtocol(reader))
    with contextlib.closing(pipe):
        while chunk := await reader.read(1 << 16):
            data += chunk
            if len(data) > MAX_OUTPUT_BYTES:
                message = f"{name} wrote more than {MAX_OUTPUT_BYTES >> 20} MiB."
                raise Refusal("output_too_large", message, "Name fewer `paths`.")
    return data.decode(errors="surrogateescape")
