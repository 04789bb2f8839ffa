"""Keeps what each attempt at a node printed, in files that only the host can write.

A run's log folder has an `index` of JSON lines, one when an attempt starts and one when it ends. An attempt's
stdout and stderr are kept together, masked, in segments named `NUMBER.OFFSET.log`. A long log loses segments
from its middle, so a gap between offsets is a cut. Nothing is buffered, so a log survives a killed host.
"""

import codecs
import logging
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.item_lists import item_id
from keelson_mcp.features.workflows.node_context import Stream
from keelson_mcp.system.atomic_write import replace_file
from keelson_mcp.system.file_reads import entries
from keelson_mcp.system.terminal_text import without_escapes
from keelson_mcp.tools.redaction.masks import MaskedStream
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_ATTEMPT_BYTES = 16 * 1024 * 1024
MAX_RUN_BYTES = 256 * 1024 * 1024
TAIL_BYTES = 256 * 1024
"""Past either bound, an attempt keeps only its last two segments of this size."""
_SEGMENT = re.compile(r"(\d+)\.(\d+)\.log")
_INTERRUPTED = "[cut: the host stopped here, so the last line may be missing]\n"
logger = logging.getLogger(__name__)


class LogKey(NamedTuple):
    node: str
    item: int | None = None
    """The index of an item of `for_each`."""

    def __str__(self) -> str:
        return self.node if self.item is None else item_id(self.node, self.item)


class Segment(NamedTuple):
    offset: int
    size: int
    path: Path


@dataclass
class StoredLog:
    """One attempt's log, as it was when it was listed."""

    number: int
    """Counts up within the run."""
    key: LogKey
    attempt: int
    """Counts up for the key, across retries, rounds and resumes."""
    status: str
    code: str | None = None
    segments: list[Segment] = field(default_factory=list)
    size: int = 0
    """In bytes, including what was cut."""

    @property
    def kept(self) -> int:
        """In bytes, without what was cut."""
        return sum(segment.size for segment in self.segments)

    def offset_after(self, kept: int) -> int:
        """The offset that follows the first `kept` of the bytes that were kept."""
        offset = 0
        for start, size, _ in self.segments:
            if kept > 0:
                offset, kept = start + min(kept, size), kept - size
        return offset

    def read(self, offset: int, limit: int) -> tuple[str, int]:
        """Return up to about `limit` bytes from `offset`, with each cut marked, and the next offset."""
        text = ""
        for start, size, path in self.segments:
            if offset < start:
                text, offset = text + _cut(start - offset), start
            if offset < start + size:
                part, used = _read_characters(path, offset - start, min(limit, start + size - offset))
                text, offset, limit = text + part, offset + used, limit - used
                if limit <= 0:
                    break
        else:
            if offset < self.size:
                text, offset = text + _cut(self.size - offset), self.size
        if offset >= self.size and self.status == "interrupted":
            text += _INTERRUPTED if text.endswith("\n") or not text else f"\n{_INTERRUPTED}"
        return text, offset


class RunLogs:
    """The logs of one run. Use it on the event loop, so that no segment is dropped while it is read."""

    def __init__(self, folder: Path, redactor: Redactor) -> None:
        self.folder, self.redactor = folder, redactor
        self._open: set[int] = set()

    def stored(self) -> list[StoredLog]:
        """Every attempt's log, in the order in which they started."""
        logs: dict[int, StoredLog] = {}
        for row in self._index():
            if "node" in row:
                number, key = row["number"], LogKey(row["node"], row["item"])
                status = "running" if number in self._open else "interrupted"
                logs[number] = StoredLog(number, key, row["attempt"], status)
            elif log := logs.get(row["number"]):
                log.status, log.code, log.size = row["status"], row["code"], row["lost_until"]
        for number, segments in _segments(self.folder).items():
            if log := logs.get(number):
                log.segments, log.size = segments, max(log.size, segments[-1].offset + segments[-1].size)
        return list(logs.values())

    def start(self, key: LogKey, *, continued: bool = False) -> "AttemptLog":
        """Start the log of the key's next attempt. One that is `continued` after an answer is no new one."""
        totals = self.totals
        totals.number += 1
        totals.attempts[key] += not (continued and totals.attempts[key])
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._add_row({"number": totals.number, **key._asdict(), "attempt": totals.attempts[key]})
        except OSError as error:
            raise Refusal("bad_home", f"The log of {key} cannot be written: {error}.") from error
        self._open.add(totals.number)
        return AttemptLog(self, key, totals.number)

    def end(self, number: int, status: str, code: str | None, lost_until: int) -> None:
        self._open.discard(number)
        with suppress(OSError):  # It then reads as interrupted.
            self._add_row({"number": number, "status": status, "code": code, "lost_until": lost_until})

    @cached_property
    def totals(self) -> "_Totals":
        logs = self.stored()
        return _Totals(
            max((log.number for log in logs), default=0),
            sum(segment.size for log in logs for segment in log.segments),
            Counter({log.key: log.attempt for log in logs}),
        )

    def _add_row(self, row: Json) -> None:
        _append(self.folder / "index", b"\n" + encode(row))  # The newline ends a row that a full disk cut.

    def _index(self) -> list[Json]:
        rows = []
        with suppress(FileNotFoundError):
            for line in (self.folder / "index").read_bytes().splitlines():
                with suppress(ValueError):
                    rows.append(decode(line))
        return rows


@dataclass
class _Totals:
    number: int
    size: int
    attempts: Counter[LogKey]


class AttemptLog:
    """Writes one attempt's log."""

    def __init__(self, run: RunLogs, key: LogKey, number: int) -> None:
        self.size, self._key = 0, key
        self._run, self._number = run, number
        self._streams: dict[Stream, tuple[codecs.IncrementalDecoder, MaskedStream]] = {}
        self._segment = 0
        """The offset of the segment that is being written."""
        self._tail: deque[int] = deque()
        self._losing = self._ended = False

    def write(self, stream: Stream, data: bytes | str) -> None:
        if stream not in self._streams:
            new_decoder = codecs.getincrementaldecoder("utf-8")
            self._streams[stream] = new_decoder("backslashreplace"), self._run.redactor.records.stream()
        decoder, masked = self._streams[stream]
        self._store(masked.feed(data if isinstance(data, str) else decoder.decode(data)))

    def flush(self) -> None:
        while self._streams:
            _, (decoder, masked) = self._streams.popitem()
            if rest := masked.feed(decoder.decode(b"", final=True)) + masked.finish():
                self._store(rest if rest.endswith("\n") else f"{rest}\n")

    def end(self, status: str, code: str | None = None) -> None:
        self.flush()
        self._ended = True
        self._run.end(self._number, status, code, self.size if self._losing else 0)

    def _store(self, text: str) -> None:
        if self._ended or not text:
            return
        data = self._mask_coloured(text).encode(errors="backslashreplace")
        try:
            self._rotate()
            _append(self._path(self._segment), data)
        except OSError as error:  # The node goes on, and its log shows the gap as a cut.
            if not self._losing:
                logger.warning("The log of %s in %s was cut: %s", self._key, self._run.folder, error)
            self._losing = True
        else:
            self._losing = False
            self._run.totals.size += len(data)
        self.size += len(data)

    def _rotate(self) -> None:
        over = self.size >= MAX_ATTEMPT_BYTES or self._run.totals.size >= MAX_RUN_BYTES
        full = self.size - self._segment >= TAIL_BYTES if self._tail else over
        if not (full or self._losing):
            return
        self._segment = self.size
        if over or self._tail:
            self._tail.append(self.size)
        if len(self._tail) > 2:
            oldest = self._tail.popleft()
            self._path(oldest).unlink(missing_ok=True)
            self._run.totals.size -= self._tail[0] - oldest

    def _mask_coloured(self, text: str) -> str:
        """A colour code can split a secret, as `grep --color` does. Such a line loses its colours."""
        mask = self._run.redactor.records.apply

        def hides_secret(part: str) -> bool:
            return "\x1b" in part and mask(plain := without_escapes(part)) != plain

        if not hides_secret(text):
            return text
        lines = text.split("\n")
        return "\n".join(mask(without_escapes(line)) if hides_secret(line) else line for line in lines)

    def _path(self, offset: int) -> Path:
        return _segment_path(self._run.folder, self._number, offset)


def edit_logs(folder: Path, edit: Callable[[str], str]) -> bool:
    """Rewrite the logs of a run that is not active, and return whether any changed. It blocks."""
    changed = False
    for number, segments in _segments(folder).items():
        shift = 0
        for offset, size, path in segments:
            old = path.read_bytes()
            new = edit(old.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            if new != old:
                replace_file(path, new)
                changed = True
            if shift:  # Otherwise a shorter segment would read as a cut.
                path.rename(_segment_path(folder, number, offset + shift))
            shift += len(new) - size
    return changed


def _segment_path(folder: Path, number: int, offset: int) -> Path:
    return folder / f"{number}.{offset}.log"


def _segments(folder: Path) -> dict[int, list[Segment]]:
    found = defaultdict[int, list[Segment]](list)
    for entry in entries(folder):
        if name := _SEGMENT.fullmatch(entry.name):
            found[int(name[1])].append(Segment(int(name[2]), entry.stat().st_size, Path(entry.path)))
    return {number: sorted(segments) for number, segments in found.items()}


def _append(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
        file.write(data)


def _read_characters(path: Path, position: int, size: int) -> tuple[str, int]:
    """Read the characters that start in a range of bytes. Return them, and how many bytes that passed."""
    with path.open("rb") as file:
        file.seek(position)
        data = file.read(size + 3)
    while size < len(data) and 0x80 <= data[size] < 0xC0:
        size += 1
    return data[:size].decode(errors="ignore"), size


def _cut(size: int) -> str:
    return f"\n[cut: {size:,} bytes were not kept]\n"
