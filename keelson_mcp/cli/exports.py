"""Where an `export` goes: JSON Lines in a new file or on stdout, or one document under `--json`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from keelson_mcp.cli.output import as_json, emit, say
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal


def deliver(rows: Iterator[Json], file: Path | None, key: str, news: Callable[[int], str]) -> None:
    """`key` names the rows in a JSON document, and `news` words how many went to the file."""
    if file is not None and str(file) != "-":
        written = _save(rows, file)
        emit({"file": str(file), key: written}, lambda: say(news(written)))
    elif as_json.get():
        emit({key: list(rows)})
    else:
        for row in rows:
            print(encode(row).decode())


def _save(rows: Iterator[Json], path: Path) -> int:
    """Write a private file. An older export may be the only copy of pruned rows, so none is replaced."""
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
