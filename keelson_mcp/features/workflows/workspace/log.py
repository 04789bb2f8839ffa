"""Sends a command's output to its attempt's log, and into run events: masked lines, limited in number."""

import asyncio
from collections.abc import Callable

from keelson_mcp.features.workflows.node_context import NodeContext

MAX_LOG_LINES, MAX_LOG_LINE = 1000, 2000
STREAM_SECONDS = 0.25
_MAX_PARTIAL = 64 * 1024


class OutputLog:
    """Each event costs a commit, so stdout is sent in batches. A quick command sends none."""

    def __init__(self, ctx: NodeContext, mask: Callable[[str], str]) -> None:
        self._report, self._mask, self._open_line = ctx.report, mask, ""
        self._stdout, self._stderr = ctx.core.redactor.records.stream(), ctx.core.redactor.records.stream()
        self._kept = ctx.log
        self._partial, self._lines = b"", 0
        self._unsent, self._streaming = bytearray(), False
        self._timer: asyncio.TimerHandle | None = None

    def excess(self, data: bytes) -> None:
        """Take stdout that is past the limit on a node's output."""
        self._kept.write("stdout", data)

    def stdout(self, data: bytes) -> None:
        self._kept.write("stdout", data)
        self._unsent += data
        self._timer = self._timer or asyncio.get_running_loop().call_later(STREAM_SECONDS, self._batch)

    def _batch(self) -> None:
        self._timer = None
        self._send(self._unsent.rfind(b"\n") + 1)

    def _send(self, size: int, *, last: bool = False) -> None:
        if size or last:
            text, self._streaming = self._unsent[:size].decode(errors="replace"), True
            del self._unsent[:size]
            self._report(
                "chunk", self._mask(self._stdout.feed(text) + (self._stdout.finish() if last else ""))
            )

    def stderr(self, data: bytes) -> None:
        self._kept.write("stderr", data)
        if self._lines <= MAX_LOG_LINES:
            *lines, rest = (self._partial + data).split(b"\n")
            self._partial = rest[:_MAX_PARTIAL]
            self._log_lines(
                self._stderr.feed("".join(f"{line.decode(errors='replace')}\n" for line in lines))
            )

    def flush(self) -> None:
        self._kept.flush()
        if self._timer:
            self._timer.cancel()
        if self._streaming:
            self._send(len(self._unsent), last=True)
        rest = self._stderr.feed(self._partial.decode(errors="replace")) if self._partial else ""
        self._log_lines(rest + self._stderr.finish())
        if self._open_line:
            self._line(self._open_line)

    def _log_lines(self, text: str) -> None:
        *lines, self._open_line = (self._open_line + text).split("\n")
        for line in lines:
            self._line(line)

    def _line(self, line: str) -> None:
        self._lines += 1
        if self._lines <= MAX_LOG_LINES:
            text = self._mask(line.removesuffix("\r"))
            self._report("log", text if len(text) <= MAX_LOG_LINE else f"{text[:MAX_LOG_LINE]} [cut]")
        elif self._lines == MAX_LOG_LINES + 1:
            text = f"Only the first {MAX_LOG_LINES:,} lines of stderr are events. `workflow logs` has more."
            self._report("warning", text)
