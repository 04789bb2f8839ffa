"""Translates one entry of a client's file into an entry of our config. Its only I/O is reading an `envFile`.

The clients' keys rarely collide, and people paste entries from one client into another, so every key is
accepted in every file. The dialect matters only where the clients differ.
"""

import io
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from keelson_mcp.contract.json import Json
from keelson_mcp.features.agents.formats.parsing import at, file_text, table
from keelson_mcp.features.agents.formats.variables import VariableTranslator
from keelson_mcp.settings.variables import fill, literal

URL_KEYS = ("httpUrl", "url", "serverUrl")
_LONGEST_TIMEOUT = 7 * 24 * 3600
_IGNORED_KEYS = frozenset({"description", "name", "version", "gallery", "dev", "required", "source"})


class Fields:
    """Typed access to an entry's keys. A wrong type raises a `ValueError` that does not quote the value."""

    def __init__(self, raw: Json) -> None:
        self._raw = raw
        self._seen = set(_IGNORED_KEYS)

    def any(self, *keys: str) -> Any:
        self._seen.update(keys)
        return next((self._raw[key] for key in keys if self._raw.get(key) is not None), None)

    def text(self, *keys: str) -> str:
        return _text(self.any(*keys), keys[0])

    def texts(self, key: str) -> list[str] | None:
        if (value := self.any(key)) is not None and not isinstance(value, list):
            raise ValueError(f"{key} should be a list, in square brackets")
        return None if value is None else [_text(item, f"each of {key}") for item in value]

    def pairs(self, key: str) -> dict[str, str]:
        if not isinstance(value := self.any(key) or {}, dict):
            raise ValueError(f"{key} should be an object of names and values")
        return {name: _text(item, f"{key}.{name}") for name, item in value.items() if item is not None}

    def flag(self, key: str) -> bool | None:
        if (word := self.text(key).lower()) not in ("", "true", "false"):
            raise ValueError(f"{key} should be true or false")
        return word == "true" if word else None

    def unread(self) -> list[str]:
        return [
            key
            for key, value in self._raw.items()
            if value and key not in self._seen and not key.startswith(("_", "$", "/"))
        ]


def _text(value: object, what: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"{what} should be text")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def is_entry(value: object) -> bool:
    return any(isinstance(at(value, key), str | list) for key in ("command", *URL_KEYS))


def translate(fields: Fields, translator: VariableTranslator, folder: Path) -> Json:
    """Return the command or URL, and the timeouts. The result is empty if the entry only adjusts another."""
    kind = fields.text("type", "transport").lower()
    command, url = fields.any("command"), fields.text(*URL_KEYS).strip()
    if url and not (command and kind in ("stdio", "local")):
        entry = _remote(url, kind, fields, translator)
    elif command:
        entry = _local(fields, translator, folder)
    else:
        return {}
    entry |= dict(_timeouts(fields, translator.dialect))
    entry["always_load"] = fields.flag("alwaysLoad")
    return {key: value for key, value in entry.items() if value}


def _local(fields: Fields, translator: VariableTranslator, folder: Path) -> Json:
    listed = isinstance(fields.any("command"), list)
    words = (fields.texts("command") or []) if listed else [fields.text("command").strip()]
    program, *args = _unwrapped([*words, *(fields.texts("args") or [])], folder)
    env = _env_file(fields.text("envFile"), translator, folder)
    for item in fields.any("env_vars") or []:
        name = _text(at(item, "name") or item, "each of env_vars")
        env[name] = translator.optional(name)
    given = fields.pairs("env") | fields.pairs("environment")
    env |= {name: translator.template(value) for name, value in given.items()}
    own = frozenset(name for name, value in given.items() if name not in value)
    if not (command := translator.template(program)):
        raise ValueError("its command is empty")
    return {
        "command": command,
        "args": [translator.template(arg, own) for arg in args],
        "env": env,
        "cwd": translator.template(fields.text("cwd")),
    }


def _unwrapped(words: list[str], folder: Path) -> list[str]:
    """Strip Windows' `cmd /c`, and split a command line that was written as one string."""
    if re.fullmatch(r"(.*[\\/])?cmd(\.exe)?", words[0], re.I):
        switches = [word.lower() for word in words[:-1]]
        words = words[switches.index("/c") + 1 :] if "/c" in switches else words
    first = words[0]
    is_path = "\\" in first or os.path.exists(folder / first) or (first.startswith("/") and words[1:])
    if " " in first.strip() and not is_path:
        words = [*shlex.split(first), *words[1:]]
    return [re.sub(r"^([\w-]+)\.(?:cmd|exe)$", r"\1", words[0]), *words[1:]]


def _env_file(name: str, translator: VariableTranslator, folder: Path) -> dict[str, str]:
    if not name:
        return {}
    path = folder / fill(
        translator.template(name),
        lambda variable: str(folder) if variable.kind == "project" else translator.env.get(variable.name, ""),
    )
    if not os.path.isfile(path):
        translator.problems.append(f"Its envFile, {path}, is missing. Put its variables in the entry's env.")
        return {}
    translator.notes.append(f"The variables of {path} are copied; later edits to that file have no effect.")
    values = dotenv_values(stream=io.StringIO(file_text(path)), interpolate=False)
    return {name: literal(value) for name, value in values.items() if value is not None}


def _remote(url: str, kind: str, fields: Fields, translator: VariableTranslator) -> Json:
    given = fields.pairs("headers") | fields.pairs("http_headers")
    headers = {name: translator.template(value) for name, value in given.items()}
    headers |= {
        header: translator.optional(name) for header, name in fields.pairs("env_http_headers").items()
    }
    if token := fields.text("bearer_token"):
        headers["Authorization"] = f"Bearer {literal(token)}"
    if name := fields.text("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{env:{name}}}"
    if helper := fields.text("headersHelper", "http_headers_helper"):
        when = ", once you have run `keelson-mcp trust` in its project" if translator.project else ""
        translator.notes.append(f"Its headers_helper runs unconfined{when}.")
    if fields.text("authProviderType") not in ("", "dynamic_discovery"):
        translator.problems.append(
            "Its client computes its credentials, which the host cannot do. Give the entry a "
            "headers_helper, or use `keelson-mcp login`."
        )
    # Where no transport is named, and always in VS Code, a client falls back to SSE by itself.
    is_explicit = fields.any("httpUrl") or translator.dialect == "codex" or "http" in kind
    looks_legacy = url.partition("?")[0].rstrip("/").endswith("/sse") and not url.startswith("ws")
    legacy = kind == "sse" or (looks_legacy and (not is_explicit or translator.dialect == "vscode"))
    return {
        "url": translator.template(url),
        "transport": "sse" if legacy else None,
        "headers": headers,
        "headers_helper": _shell_line(helper, translator),
        "oauth": _oauth(fields, translator),
    }


def _shell_line(line: str, translator: VariableTranslator) -> str:
    """Translate the folders that only Claude Code knows. The shell expands the other variables."""
    parts = re.split(r"(\$\{CLAUDE_(?:PLUGIN_ROOT|PLUGIN_DATA|PROJECT_DIR)\})", line)
    return "".join(
        translator.template(part) if index % 2 else literal(part) for index, part in enumerate(parts)
    )


def _oauth(fields: Fields, translator: VariableTranslator) -> Json:
    given = {key.replace("_", "").lower(): value for key, value in table(fields.any("oauth", "auth")).items()}
    scopes = given.get("scopes") or given.get("scope") or fields.texts("scopes")
    port = given.get("callbackport")
    oauth = {
        "client_id": translator.template(_text(given.get("clientid"), "the OAuth client's id")),
        "client_secret": translator.template(_text(given.get("clientsecret"), "the OAuth client's secret")),
        "redirect_uri": _text(given.get("redirecturi"), "the OAuth redirect URI")
        or (port and f"http://localhost:{port}/callback"),
        "scopes": scopes.split() if isinstance(scopes, str) else scopes,
    }
    return {key: value for key, value in oauth.items() if value}


def _timeouts(fields: Fields, dialect: str) -> Iterator[tuple[str, float]]:
    timeout = fields.any("timeout")
    given = [
        ("startup_timeout", fields.any("startup_timeout_ms") or at(timeout, "startup"), 1000),
        ("startup_timeout", fields.any("startup_timeout_sec"), 1),
        ("timeout", fields.any("tool_timeout_sec"), 1),
        ("timeout", at(timeout, "request"), 1000),
    ]
    if timeout and not isinstance(timeout, dict):
        # These clients count milliseconds, but READMEs written for others count seconds.
        unit = 1000 if _number(timeout) >= 1000 else 1
        given.append(("startup_timeout" if dialect == "opencode" else "timeout", timeout, unit))
    for key, value, unit in given:
        if value and (seconds := min(_number(value) / unit, _LONGEST_TIMEOUT)) > 0:
            yield key, int(seconds) if seconds == int(seconds) else seconds


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a timeout should be a number") from None
