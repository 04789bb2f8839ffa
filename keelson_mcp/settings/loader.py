"""Reads `config.toml`, explains its errors, and reloads it when it changes."""

import asyncio
import codecs
import hashlib
import os
import time
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.settings.config import Config, ProjectConfig
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.policy import PolicySettings
from keelson_mcp.system.signal import Signal

C = TypeVar("C", bound=ProjectConfig)
MAX_CONFIG_BYTES = 1024 * 1024
SETTLE_SECONDS = 0.05
"""An editor may empty the file before it writes it. An edit counts once it is this old."""


def _read(path: Path) -> bytes:
    try:
        # Do not block: a project's config may be a link to a pipe.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1) or b""
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise Refusal("bad_config", f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise Refusal("bad_config", f"{path} is over the limit of {MAX_CONFIG_BYTES >> 20} MiB.")
    return data


def _text(data: bytes, path: Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{path}, line {line}: the file is not UTF-8."
        raise Refusal("bad_config", message, "Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """A config file's text. A missing file is empty."""
    return _text(_read(path), path)


def stamp_of(path: str | Path) -> tuple[int, int, int] | None:
    """A value that changes whenever the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ctime_ns, found.st_size, found.st_ino


def read_config(path: Path) -> Config:
    return parse_config(read_text(path), path)


def _table(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = "Correct the TOML. Text needs straight quotes, and a backslash needs 'single' ones."
        raise Refusal("bad_config", f"{path} is not valid TOML: {error}.", remedy) from None


def parse_config(text: str, path: Path, env: Mapping[str, str] | None = None) -> Config:
    """Parse a config, then apply the `KEELSON_<TABLE>_<KEY>` variables of `env`."""
    table = _table(text, path)
    config = _validate(Config, table, str(path))
    for section, key, value in _overrides(env or {}):
        table[section] = {**table.get(section, {}), key: value}
        config = _validate(Config, table, "the variable " + f"KEELSON_{section}_{key}".upper())
    return config


def parse_project_config(text: str, path: Path) -> ProjectConfig:
    return _validate(ProjectConfig, _table(text, path), str(path))


def salvaged_policy(path: Path) -> PolicySettings:
    """What a file with an error still denies or asks."""
    from keelson_mcp.settings.broken_config import salvage_policy

    return salvage_policy(_any_text(path))


def _any_text(path: Path) -> str:
    try:
        data = _read(path)
    except Refusal:
        return ""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")


def _overrides(env: Mapping[str, str]) -> Iterator[tuple[str, str, object]]:
    for section, field in Config.model_fields.items():
        prefix = f"KEELSON_{section}_".upper()
        if hasattr(field.annotation, "model_fields") and any(name.startswith(prefix) for name in env):
            from keelson_mcp.settings.overrides import TableOverrides  # It is slow to import.

            for key, value in TableOverrides(field.annotation, prefix, env)().items():
                yield section, key, value


def _validate(kind: type[C], table: dict[str, Any], origin: str) -> C:
    servers = table.get("servers")
    try:
        return kind.model_validate(table, context=list(servers) if isinstance(servers, dict) else None)
    except ValidationError as error:
        problems = list(dict.fromkeys(_explain(found, table, kind) for found in error.errors()))
        lines = problems[0] if len(problems) == 1 else "".join(f"\n  {problem}" for problem in problems[:20])
        raise Refusal("bad_config", f"{origin}: {lines}") from None


def _explain(error: ErrorDetails, table: dict[str, Any], kind: type[BaseModel]) -> str:
    *parents, last = error["loc"]
    key = _key(error["loc"], table) + (f".{last}" if error["type"] == "missing" else "")
    if error["type"] == "extra_forbidden":
        known = _keys_at(kind, parents)
        return f"{key} is not a known key. " + (
            nearest(str(last), known, 1) or f"The keys are {', '.join(known)}."
        )
    if error["type"] == "missing":
        return f"{key} is missing; add it."
    problem = "it should be a table" if error["type"] in ("model_type", "dict_type") else error["msg"]
    return f"{key}: {problem.removeprefix('Value error, ').replace('Input should', 'it should')}."


def _key(location: tuple[int | str, ...], table: Any) -> str:
    """The dotted key as the user wrote it, without the steps that pydantic adds."""
    key = ""
    for step in location:
        if isinstance(table, list) and isinstance(step, int):
            key, table = f"{key}[{step}]", table[step]
        elif isinstance(table, dict) and step in table:
            key, table = f"{key}.{step}", table[step]
    return key.lstrip(".")


def _keys_at(kind: Any, location: list[int | str]) -> list[str]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        if not location:
            return list(kind.model_fields)
        field = kind.model_fields.get(str(location[0]))
        return _keys_at(field.annotation if field else kind, location[1:])
    inner = location[1:] if get_origin(kind) in (dict, list) else location
    return [key for part in get_args(kind) for key in _keys_at(part, inner)]


class Settings:
    """The config in force. A broken edit sets `error`, and leaves the last good config serving."""

    def __init__(self, home: Home, env: Mapping[str, str] | None = None) -> None:
        self.home = home
        self.changed = Signal()
        self.error: Refusal | None = None
        self.salvaged: list[PolicySettings] = []
        """The deny and ask rules of a broken edit. They apply in addition to the last good config's."""
        self.waiting: list[str] = []
        """The keys that a broken edit changes. `error` names them too."""
        self._env = env
        self._path = home.config
        self._stamp = stamp_of(self._path)
        self._load()

    def _load(self) -> None:
        text = _text(data := _read(self._path), self._path)
        self.config = parse_config(text, self._path, self._env)
        self.digest, self._last_good = hashlib.sha256(data).hexdigest(), text

    def _salvage(self, error: Refusal) -> None:
        from keelson_mcp.settings.broken_config import edited_keys, salvage_limits, salvage_policy

        text = _any_text(self._path)
        self.salvaged = [salvage_policy(text), *salvage_limits(text, self._last_good, self.config)]
        self.waiting = edited_keys(text, self._last_good, self.config)
        self.error = error
        if keys := ", ".join(self.waiting[:20]) + (" and more" if self.waiting[20:] else ""):
            note = f"Until it is corrected, the edits to {keys} wait, except where they deny a call."
            self.error = Refusal(error.code, error.message, f"{error.remedy} {note}".strip())

    def reload(self, *, changed: bool = False) -> None:
        """Apply the file as it is now. Pass `changed` if the environment has changed."""
        self._stamp = stamp_of(self._path)
        before = self.digest, str(self.error)
        try:
            self._load()
            self.error, self.salvaged, self.waiting = None, [], []
        except Refusal as refusal:
            self._salvage(refusal)
        if changed or (self.digest, str(self.error)) != before:
            self.changed.fire()

    def reload_or_refuse(self) -> None:
        """For operator commands, where using the last good config would hide a broken edit."""
        self.reload()
        if error := self.error:
            raise Refusal(error.code, error.message, error.remedy)

    async def refresh(self) -> None:
        """Apply any edit. It costs one `stat`, so every call does it and never runs under old rules."""
        while (stamp := stamp_of(self._path)) != self._stamp:
            if stamp is None or abs(time.time() - stamp[0] / 1e9) < SETTLE_SECONDS:
                await asyncio.sleep(SETTLE_SECONDS)
            if stamp_of(self._path) == stamp:
                self.reload()

    async def watch(self) -> None:
        """Notice edits between calls too, so that clients are notified of new tools."""
        while True:
            await asyncio.sleep(0.5)
            await self.refresh()
