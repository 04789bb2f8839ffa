"""Edits to `config.toml` that leave the rest of the user's file as it was written.

Every function here blocks, and raises `Refusal` with the file untouched.
"""

import contextlib
import fcntl
import os
import stat
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.container import Container
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Array, Comment, InlineTable, Item, Table, Whitespace

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.loader import parse_config, read_config
from keelson_mcp.system.atomic_write import replace_file
from keelson_mcp.system.fds import closing

Edit = tuple[Sequence[str], object | None]
_BOM = "\ufeff"
_HEADER_DEPTH = 2
"""A new table gets a header down to `[servers.ID]`. Deeper ones are written inline."""


def put(path: Path, keys: Sequence[str], value: object | None) -> None:
    """Give a key or a table this value, or remove it with `None`. The result must be a valid config."""
    put_all(path, [(keys, value)])


def put_all(path: Path, edits: Iterable[Edit]) -> None:
    """Make several edits in one write, or none of them."""
    try:
        with _locked(path.parent):
            read_config(path)
            raw = path.read_bytes().decode() if path.exists() else ""
            windows = raw.count("\r\n") == raw.count("\n") > 0
            text = raw.removeprefix(_BOM).replace("\r\n" if windows else "\n", "\n")
            text = _edited(text, edits, path).replace("\n", "\r\n" if windows else "\n")
            if text != raw.removeprefix(_BOM):
                rewrite(path.resolve(), (_BOM if raw.startswith(_BOM) else "") + text)
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}."
        remedy = "Check that its disk has room, and that you may write there."
        raise Refusal("config_not_editable", message, remedy) from None


def require_unused_id(path: Path, id: str) -> None:
    if id in read_config(path).servers:
        remedy = f"Choose another id, or run `keelson-mcp remove {id}` first."
        raise Refusal("server_exists", f"{path} already has a server {id!r}.", remedy)


def add_server(path: Path, id: str, entry: Json) -> None:
    require_unused_id(path, id)
    put(path, ("servers", id), entry)


def remove_server(path: Path, id: str) -> None:
    if id not in read_config(path).servers:
        remedy = "`keelson-mcp status` lists the servers."
        raise Refusal("unknown_server", f"{path} has no server {id!r}.", remedy)
    put(path, ("servers", id), None)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Allow one edit at a time. The lock is on the folder, since the file is replaced."""
    with closing(os.open(folder, os.O_RDONLY)) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _edited(text: str, edits: Iterable[Edit], path: Path) -> str:
    wanted = before = tomllib.loads(text)
    for keys, value in edits:
        wanted = with_value(wanted, keys, value)
    try:
        # Run the loader's checks. `encode` rejects command-line bytes that TOML cannot hold.
        draft = tomlkit.dumps({key: _inline(item) for key, item in wanted.items()})
        parse_config(draft.encode().decode(), path)
    except (Refusal, ValueError) as fault:
        message = f"Nothing was changed, as that would break the config. {fault}"
        raise Refusal("bad_arguments", message) from None
    for keys, value in _differences((), before, wanted):
        if (changed := edit_faithfully(text, keys, value)) is None:
            message = f"{_dotted(keys)} cannot be edited without disturbing the rest of {path}."
            raise Refusal("config_not_editable", message, "Edit the file by hand.")
        text = changed
    return text


def with_value(table: Json, keys: Sequence[str], value: object | None) -> Json:
    first, *rest = keys
    if rest:
        inner = table.get(first)
        if value is None and not isinstance(inner, dict):
            return table
        value = with_value(inner if isinstance(inner, dict) else {}, rest, value)
    return {key: item for key, item in (table | {first: value}).items() if item is not None}


def _differences(keys: tuple[str, ...], old: object, new: object) -> Iterator[Edit]:
    """The smallest edits, so that what stays the same keeps its comments. Additions come first."""
    if old is None and len(keys) < _HEADER_DEPTH and isinstance(new, dict) and new:
        old = {} if all(isinstance(item, dict) for item in new.values()) else None
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            yield from _differences((*keys, key), old.get(key), new.get(key))
    elif old != new:
        yield keys, new


def edit_faithfully(text: str, keys: Sequence[str], value: object | None) -> str | None:
    """TOML has many styles for one value. Try each way to edit, and use the first that changes only this."""
    wanted = with_value(tomllib.loads(text), keys, value)
    ways = [_without] if value is None else [_as_section, _as_line, _as_items, _in_place, _remove_and_add]
    for way in ways:
        with contextlib.suppress(TOMLKitError, ValueError, LookupError, TypeError):
            edited = way(text, keys, value)
            if pruned(tomllib.loads(edited), keys[:-1]) == pruned(wanted, keys[:-1]):
                return edited
    return None


def pruned(table: Json, keys: Sequence[str]) -> Json:
    """Drop the empty tables along `keys`, since an implicit table disappears with its last key."""
    if not keys or not isinstance(inner := table.get(keys[0]), dict):
        return table
    return with_value(table, keys[:1], pruned(inner, keys[1:]) or None)


def _as_section(text: str, keys: Sequence[str], value: object) -> str:
    """Append a table to the file, where it cannot separate a comment from what it describes."""
    if not isinstance(value, dict) or len(keys) > _HEADER_DEPTH:
        return text
    gap = "" if text[-2:] in ("", "\n\n") else "\n" if text.endswith("\n") else "\n\n"
    return f"{text}{gap}[{_dotted(keys)}]\n" + tomlkit.dumps({key: _inline(v) for key, v in value.items()})


def _as_line(text: str, keys: Sequence[str], value: object) -> str:
    """Add a line below the last key of the nearest table that has a header."""
    document = tomlkit.parse(text if text.endswith("\n") or not text else text + "\n")
    container, rest = min(_tables_with_headers(document, keys), key=lambda found: len(found[1]))
    lines = [
        index + 1
        for index, (key, item) in enumerate(container.body)
        if key is not None and (key.is_dotted() or not isinstance(item, Table | AoT))
    ]
    line = f"{_dotted(rest)} = {tomlkit.item(_inline(value)).as_string()}\n"
    container.body.insert(max(lines, default=0), (None, Whitespace(line)))
    return document.as_string()


def _tables_with_headers(
    container: Container, keys: Sequence[str], header: bool = True
) -> Iterator[tuple[Container, Sequence[str]]]:
    if header:
        yield container, keys
    for key, item in container.body:
        if len(keys) > 1 and key is not None and key.key == keys[0] and isinstance(item, Table):
            yield from _tables_with_headers(item.value, keys[1:], not item.is_super_table())


def _as_items(text: str, keys: Sequence[str], value: object) -> str:
    """Edit a list item by item, so that it keeps its layout and its comments."""
    document = tomlkit.parse(text)
    array = _parent(document, keys)[keys[-1]]
    if isinstance(array, Array) and isinstance(value, list):
        for index in reversed(range(len(array))):
            if array[index] not in value:
                del array[index]
        array.extend(map(_inline, value[len(array) :]))
    return document.as_string()


def _in_place(text: str, keys: Sequence[str], value: object) -> str:
    document = tomlkit.parse(text)
    _parent(document, keys)[keys[-1]] = _inline(value)
    return document.as_string()


def _remove_and_add(text: str, keys: Sequence[str], value: object) -> str:
    return _as_line(_without(text, keys, None), keys, value)


def _without(text: str, keys: Sequence[str], value: object) -> str:
    document = tomlkit.parse(text)
    _drop(document, keys)
    return document.as_string()


def _parent(table: Any, keys: Sequence[str]) -> Any:
    for key in keys[:-1]:
        table = table[key]
    return table


def _dotted(keys: Sequence[str]) -> str:
    return ".".join(tomlkit.key(key).as_string() for key in keys)


def _inline(value: object) -> object:
    if isinstance(value, list):
        array = tomlkit.array()  # A plain list of tables would be written with `[[headers]]`.
        array.extend(_inline(item) for item in value)
        return array
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    return value


def _drop(container: Container, keys: Sequence[str]) -> None:
    """Remove a key from every place that adds to it: TOML lets a table be written in pieces."""
    for index, (key, item) in enumerate(container.body):
        if key is None or key.key != keys[0]:
            continue
        if len(keys) == 1:
            # tomlkit files the comments above a header under the table before it, so those stay.
            above_next = "".join(reversed([part.as_string() for part in _trailing(item)]))
            container.body[index] = (None, Whitespace(above_next.lstrip("\r\n")))
        elif isinstance(item, InlineTable):
            _parent(item, keys[1:]).pop(keys[-1], None)
        elif isinstance(item, Table):
            _drop(item.value, keys[1:])


def _trailing(item: Item) -> Iterator[Item]:
    """The comments and blank lines that end a table, last first."""
    for _, part in reversed(item.value.body if isinstance(item, Table) else []):
        if not isinstance(part, Comment | Whitespace):
            yield from _trailing(part)
            return
        yield part


def rewrite(path: Path, text: str) -> None:
    """Replace a user's file and keep its mode. A new one is private, as it may hold keys."""
    replace_file(path, text.encode(), mode=stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600)
