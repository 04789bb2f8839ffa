"""A server's log: what it wrote to stderr, with secrets masked, in two files of bounded size."""

import contextlib
import os
from collections import deque
from pathlib import Path

from keelson_mcp.tools.redaction.masks import MaskedStream
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_FILE_BYTES = 512 * 1024
MAX_LINE_BYTES = 64 * 1024
LAST_LINES = 12


class ServerLog:
    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path, self._older = path, path.with_suffix(".log.1")
        self._redactor = redactor

    def write(self, data: bytes) -> str:
        """Append whole lines. Returns them with secrets masked."""
        text = self._redactor.records.apply(data.decode(errors="replace"))
        kept = text.encode()[-MAX_FILE_BYTES:]
        # A full disk must not stop the server.
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if self._path.exists() and self._path.stat().st_size + len(kept) > MAX_FILE_BYTES:
                os.replace(self._path, self._older)
            with self._path.open("ab") as file:
                file.write(kept)
        return text

    def stream(self) -> MaskedStream:
        return self._redactor.records.stream()

    def note(self, text: str) -> None:
        self.write(f"[keelson-mcp] {text}\n".encode(errors="replace"))

    def tail(self, lines: int) -> list[str]:
        data = b"".join(path.read_bytes() for path in (self._older, self._path) if path.exists())
        return data.decode(errors="replace").splitlines()[-lines:] if lines > 0 else []


class Stderr:
    """One process's stderr. It logs whole lines only, so a secret split across reads is masked."""

    def __init__(self, log: ServerLog) -> None:
        self._log, self._stream = log, log.stream()
        self._partial = b""
        self._skipping = False
        self.last: deque[str] = deque(maxlen=LAST_LINES)

    def feed(self, data: bytes) -> None:
        if self._skipping:
            _, ended, data = data.partition(b"\n")
            self._skipping = not ended
        whole, newline, self._partial = (self._partial + data).rpartition(b"\n")
        if len(self._partial) > MAX_LINE_BYTES:
            whole += newline + b" ".join(self._partial[:MAX_LINE_BYTES].split(b" ")[:-1]) + b" [line cut]"
            self._partial, self._skipping, newline = b"", True, b"\n"
        if newline:
            self._keep(self._stream.feed((whole + newline).decode(errors="replace")))

    def finish(self) -> None:
        if self._partial:
            self.feed(b"\n")
        self._keep(self._stream.finish())

    def _keep(self, text: str) -> None:
        if text:
            lines = self._log.write(text.encode()).rsplit("\n", LAST_LINES * 2)[-LAST_LINES * 2 :]
            self.last.extend(line[:500] for line in lines if line.strip())
