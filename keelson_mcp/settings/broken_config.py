"""Recovers the deny and ask rules from a config that is not valid, and names what else it changes.

The rules add to the policy in force, so they can only restrict. When in doubt, they restrict more:
an unreadable condition is left out, and an `allow` with any error is dropped.
"""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from keelson_mcp.settings.config import Config, ExposeSettings
from keelson_mcp.settings.policy import PolicySettings, Rule, meant_pattern
from keelson_mcp.settings.servers import ServerEntry

_UNREADABLE = object()
_MAX_STATEMENT_LINES = 500
_Table = dict[str, Any]


def salvage_policy(text: str) -> PolicySettings:
    top = _parsed(text)
    ids = list(servers) if isinstance(servers := top.get("servers"), dict) else []
    tables = [top, *(table for table in _under(top, "policy") if isinstance(table, dict))]
    deny = [_pattern(each, ids) for table in tables for each in _under(table, "deny")]
    rules = [_rule(each, ids) for table in tables for each in _under(table, "rules")]
    return PolicySettings.model_construct(deny=deny, rules=[rule for rule in rules if rule])


def salvage_limits(text: str, last_good: str, in_force: Config) -> list[PolicySettings]:
    """The text's new restrictions outside `[policy]`, each as its own policy so that none lifts another."""
    top = _parsed(text)
    limits = [rules for table in _under(top, "expose") for rules in _expose_rules(table, in_force.expose)]
    for servers in _under(top, "servers"):
        for id, entry in in_force.servers.items() if isinstance(servers, dict) else ():
            for table in _as_list(servers.get(id)):
                limits += _server_rules(id, table, entry)
    if any(top.get(name) for name in _parsed(last_good)):  # Or else the file is damaged, not edited.
        limits += _removal_rules(top, in_force)
    return [PolicySettings.model_construct(rules=rules) for rules in limits]


def edited_keys(text: str, last_good: str, in_force: Config) -> list[str]:
    """The dotted keys that the text changes. A new entry restricts nothing, and is left out."""
    return sorted({".".join(keys) for keys in _changes(_parsed(last_good), _parsed(text), in_force, ())})


def _changes(old: object, new: object, in_force: object, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if old == new:
        return
    is_removed_entry = new is None and len(path) == 2
    if len(path) == 3 or is_removed_entry or not isinstance(in_force, BaseModel | dict):
        yield path
        return
    before, after, known = _as_table(old), _as_table(new), dict(in_force)
    for name in before | after:
        key = _nearest(name, known) if isinstance(in_force, BaseModel) else name
        if key and key in known:
            yield from _changes(before.get(name), after.get(name), known[key], (*path, key))


def _removal_rules(top: _Table, in_force: Config) -> Iterator[list[Rule]]:
    """For what the text no longer has: a server, or a pattern of a rib's `may_call`."""
    for id in in_force.servers:
        if not any(id in _as_table(servers) for servers in _under(top, "servers")):
            yield _deny({"reason": f"servers.{id} was removed", "tool": [f"mcp__{id}__*"]})
    for id, entry in in_force.ribs.items():
        tables = [each for ribs in _under(top, "ribs") for each in _as_list(_as_table(ribs).get(id))]
        kept = _strings([word for table in tables for word in _under(_as_table(table), "may_call")])
        if not {*entry.may_call} <= {*kept}:
            where = {"reason": f"see ribs.{id}.may_call", "caller": [f"rib:{id}"]}
            # A rib needs no grant for its own tools, nor for what is no tool, such as a workflow's node.
            yield _deny(where, unless={"tool": [*kept, f"mcp__{id}__*", "mcp__*/*"]})


def _expose_rules(table: object, in_force: ExposeSettings) -> Iterator[list[Rule]]:
    for key, value in _edits(table, in_force):
        where = {"reason": f"see expose.{key}", "caller": ["client:*"]}
        if key == "hide" and (words := _strings(value)):
            yield _deny(where, tool=[meant_pattern(word, ()) for word in words])
        elif key == "read_only" and value:
            yield _deny(where, capability=["write", "execute"])


def _server_rules(id: str, table: object, in_force: ServerEntry) -> Iterator[list[Rule]]:
    for key, value in _edits(table, in_force):
        where = {"reason": f"see servers.{id}.{key}", "tool": [f"mcp__{id}__*"]}
        words = _strings(value)
        tools, all_readable = [f"mcp__{id}__{word}" for word in words], words == _as_list(value)
        match key:
            case "disabled_tools" if words and all_readable:
                yield _deny(where, tool=tools)
            case "except_projects" if words and all_readable:
                yield _deny(where, project=words)
            case "tools":  # The protocol's other methods, such as `resources/read`, are not tools.
                yield _deny(where, unless={"tool": [*tools, f"mcp__{id}__*/*"]})
            case "projects" if words:
                yield _deny(where, unless={"project": words})
            case "projects":
                yield _deny(where)
            case "disabled_tools" | "except_projects" | "enabled" if value not in ([], True):
                yield _deny(where)
            case "sandbox" if _sandbox_differs(value, in_force):
                yield _deny(where)  # No rule can narrow the sandbox of a process.


def _sandbox_differs(written: object, in_force: ServerEntry) -> bool:
    try:
        sandbox = ServerEntry.model_validate({"command": "any", "sandbox": written}).sandbox
    except ValidationError:
        return True
    return sandbox is not None and sandbox.model_dump() != in_force.model_dump()["sandbox"]


def _edits(table: object, in_force: BaseModel) -> Iterator[tuple[str, Any]]:
    for name, value in table.items() if isinstance(table, dict) else ():
        # Other programs call `tools` `enabled_tools`, which would be matched to `disabled_tools`.
        key = "tools" if name == "enabled_tools" else _nearest(name, type(in_force).model_fields)
        if key and value != getattr(in_force, key):
            yield key, value


def _deny(where: _Table, unless: _Table | None = None, **conditions: Any) -> list[Rule]:
    deny = Rule.model_construct(decision="deny", unless_allowed=True, **where | conditions)
    return [Rule.model_construct(decision="allow", **unless), deny] if unless else [deny]


def _parsed(text: str) -> _Table:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return _by_statement(text)


def _nearest(word: object, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(word).lower(), list(known), 1, 0.7)), None)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_table(value: object) -> _Table:
    return value if isinstance(value, dict) else {}


def _strings(value: object) -> list[str]:
    return [each for each in _as_list(value) if isinstance(each, str)]


def _under(table: _Table, key: str) -> list[Any]:
    """The values under a key, even a misspelled one."""
    return [each for name, value in table.items() if _nearest(name, [key]) for each in _as_list(value)]


def _pattern(written: object, ids: list[str]) -> str:
    return meant_pattern(written, ids) if isinstance(written, str) else "*"


def _valid(table: object, ids: list[str]) -> Rule | None:
    try:
        return Rule.model_validate(table, context=ids)
    except ValidationError:
        return None


def _rule(written: object, ids: list[str]) -> Rule | None:
    if rule := _valid(written, ids):
        return rule
    given = written if isinstance(written, dict) else {}
    table = {key: value for name, value in given.items() if (key := _nearest(name, Rule.model_fields))}
    table |= {key: value for key, value in given.items() if key in Rule.model_fields}
    decision = _nearest(table.pop("decision", ""), ("allow", "ask", "deny")) or "deny"
    if decision == "allow":
        return None
    if "tool" in table:
        table["tool"] = [_pattern(each, ids) for each in _as_list(table["tool"])]
    base = {"decision": decision}
    return _valid(
        base | {key: value for key, value in table.items() if _valid(base | {key: value}, ids)}, ids
    )


def _by_statement(text: str) -> _Table:
    """Parse invalid TOML one statement at a time. A value that cannot be parsed becomes `_UNREADABLE`."""
    top: _Table = {}
    table = top
    for line, parsed in _statements(text.replace("\r\n", "\n").split("\n")):
        words = re.findall(r"[\w-]+", line.partition("=")[0].partition("#")[0])
        if line.lstrip().startswith("["):
            table = _open(top, words if parsed is None else _header(parsed), is_array="[[" in line)
        elif parsed is not None:
            _merge(table, parsed)
        elif words and "=" in line:
            _merge(table, {words[-1] if words[0] == "policy" else words[0]: _UNREADABLE})
        elif words:
            table.setdefault(words[0], _UNREADABLE)
    return top


def _statements(lines: list[str]) -> Iterator[tuple[str, _Table | None]]:
    """Yield each statement's first line, with its parsed value or None."""
    at = 0
    while at < len(lines):
        parsed, length = None, 1
        for count in range(1, min(_MAX_STATEMENT_LINES, len(lines) - at) + 1):
            try:
                parsed, length = tomllib.loads("\n".join(lines[at : at + count]) + "\n"), count
            except (ValueError, RecursionError) as error:
                if "end of document" in str(error):
                    continue
            break
        yield lines[at], parsed
        at += length


def _header(parsed: object) -> list[str]:
    path = []
    while isinstance(parsed, dict) and parsed:
        [(name, parsed)] = parsed.items()
        path.append(name)
    return path


def _open(top: _Table, path: list[str], *, is_array: bool) -> _Table:
    table = top
    for depth, name in enumerate(path, 1):
        tables = [each for each in _as_list(table.get(name)) if isinstance(each, dict)]
        if depth == len(path) and (is_array or name == "rules"):
            table[name] = tables = [*tables, {}]
        elif not tables:
            tables = [{}]
            table[name] = [*_as_list(table[name]), *tables] if name in table else tables[0]
        table = tables[-1]
    return table


def _merge(table: _Table, more: _Table) -> None:
    for key, value in more.items():
        if key not in table:
            table[key] = value
        elif isinstance(value, dict) and isinstance(table[key], dict):
            _merge(table[key], value)
        else:
            table[key] = [*_as_list(table[key]), *_as_list(value)]
