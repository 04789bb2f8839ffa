"""Writes the rows of an `export`: JSON Lines in a new file or on stdout, or one document under `--json`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from keelson_mcp.cli.output import as_json, emit
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal


def write_export(rows: Iterator[Json], file: Path | None, key: str, summary: Callable[[int], str]) -> None:
    """`key` names the rows in the JSON document. `summary` gives the message for the number written."""
    if file is not None and str(file) != "-":
        written = _save(rows, file)
        emit({"file": str(file), key: written}, summary(written))
    elif as_json.get():
        emit({key: list(rows)}, "")
    else:
        for row in rows:
            print(encode(row).decode())


def _save(rows: Iterator[Json], path: Path) -> int:
    """Write a new private file. Never overwrite: an older export may be the only copy of pruned rows."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Refusal("file_exists", f"{path} exists.", "Name a new file, or remove that one.") from None
    written = 0
    try:
        with open(descriptor, "wb") as file:
            for row in rows:
                file.write(encode(row) + b"\n")
                written += 1
    except BaseException:
        path.unlink()
        raise
    return written
