"""A file for the ledger rows that the database refused, one on each line, so that they survive a crash."""

import os
from collections.abc import Iterator

import msgspec

from keelson_mcp.ledger.chain import LedgerRow
from keelson_mcp.settings.home import Home

SPOOL = "ledger.spool"


class Spool:
    def __init__(self, home: Home) -> None:
        self._path = home.root / SPOOL
        self._end = self._path.stat().st_size if self._path.exists() else 0

    def rows(self, key: bytes) -> Iterator[LedgerRow]:
        """The rows that are complete and sealed by this key. Some may already be committed."""
        for line in self._path.read_bytes().splitlines() if self._end else ():
            try:
                row = msgspec.json.decode(line, type=LedgerRow)
            except ValueError:
                continue
            if row.is_sealed_by(key) and row.preview_is_true():
                yield row

    def add(self, row: LedgerRow) -> None:
        # The newline comes first, so that a row still starts its own line after a partial write.
        self._end += self._write(b"\n" + msgspec.json.encode(row), self._end)

    def clear(self) -> None:
        """Overwrite the rows, since a preview must be erasable. The file keeps its room on the disk."""
        if self._end and self._write(b" " * self._end, 0) == self._end:
            self._end = 0

    def _write(self, data: bytes, at: int) -> int:
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                return os.pwrite(file.fileno(), data, at)
        except OSError:
            return 0
