"""Builds the views of the Servers page from the `status` report."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.views import (
    MAX_ITEMS,
    MAX_TEXT,
    Action,
    Board,
    Card,
    Cards,
    Cell,
    Link,
    Log,
    Paging,
    Row,
    Rows,
    Stat,
    Stats,
    Text,
    Tone,
    View,
)
from keelson_mcp.features.servers.request_cards import request_cards
from keelson_mcp.system.plural import count
from keelson_mcp.view_parts import clipped, code

Memory = Mapping[int, int]
"""Bytes, by pid."""

LOG_LINES = 200
_TONES: dict[str, Tone] = {"running": "ok", "starting": "busy", "failed": "error"}
_ERROR_CHARACTERS = 240


def overview(status: Json, memory: Memory) -> Board:
    servers = status["servers"]
    tools = sum(server["known_tools"] or 0 for server in servers if server["state"] != "disabled")
    stats = [
        _running([server["state"] for server in servers]),
        Stat(label="Tools", value=tools, note="From these servers, when last listed"),
        Stat(
            label="Memory",
            value=_megabytes(sum(memory.values())),
            note=(own := _megabytes(memory.get(status["pid"], 0))) and f"{own} of it is the host",
        ),
        _sandbox(status["kernel"], servers),
    ]
    errors = {"The last good config is in use": status["config"]["error"]}
    errors["This project's config is not in use"] = (status["project"] or {}).get("error")
    rows = [
        Row(title=title, badge=Text(text="config", tone="error"), note=error)
        for title, error in errors.items()
        if error
    ]
    requests = _requests(servers)
    cards = Cards(
        title="All servers" if requests else None,
        items=[_card(server, memory, brief=True) for server in servers[:MAX_ITEMS]],
        paging=_cut(servers),
        empty="No servers yet. Add one with: keelson-mcp add ID -- COMMAND",
    )
    return Board(sections=[Stats(items=stats), *([Rows(items=rows)] if rows else []), *requests, cards])


def _running(states: Sequence[str]) -> Stat:
    others = [f"{states.count(state)} {state}" for state in ("failed", "disabled") if state in states]
    return Stat(
        label="Running",
        value=f"{states.count('running')} of {len(states)}",
        note=", ".join(others) or "The rest start when called",
        tone="error" if "failed" in states else None,
    )


def _sandbox(kernel: Json, servers: Sequence[Json]) -> Stat:
    if kernel["lacks"]:
        return Stat(label="Sandbox", value="None", note=kernel["lacks"], tone="warn")
    mechanism = f"Landlock ABI {kernel['abi']}, seccomp"
    off = [server for server in servers if server["sandbox"] is False and server["state"] != "disabled"]
    if unconfined := sum(not _is_contained(server) for server in off):
        return Stat(label="Sandbox", value=f"Off for {unconfined}", note=mechanism, tone="warn")
    return Stat(label="Sandbox", value="Enforced", note=mechanism, tone="ok")


def detail(server: Json, memory: Memory, log: Sequence[str]) -> Board:
    sections: list[View] = [Cards(items=[_card(server, memory, brief=False)])]
    # A container's processes here are only the engine's clients.
    limited = [] if _is_contained(server) else server["processes"]
    if processes := [_process(process, memory) for process in limited if "pid" in process]:
        sections.append(
            Cards(title="What the kernel enforces", items=processes[:MAX_ITEMS], paging=_cut(processes))
        )
    sections[1:1] = _requests([server])
    title = f"Log: the last {LOG_LINES} lines" if len(log) > LOG_LINES else "Log"
    sections.append(Log(title=title, text="\n".join(log[-LOG_LINES:])[-MAX_TEXT:] or "Nothing yet."))
    return Board(subject=server["key"], sections=sections)


def _requests(servers: Sequence[Json]) -> list[Cards]:
    cards = request_cards(servers)
    return (
        [Cards(title="Waiting for your answer", items=cards[:MAX_ITEMS], paging=_cut(cards))] if cards else []
    )


def _cut(items: Sequence[object]) -> Paging | None:
    return Paging(start=0, total=len(items)) if len(items) > MAX_ITEMS else None


def _card(server: Json, memory: Memory, *, brief: bool) -> Card:
    error, denied = server["error"], len(server["denied"])
    if brief and error:
        error = clipped(error, _ERROR_CHARACTERS)
    waiting = f"{count(denied, 'request')} to answer"
    link = Link(surface="servers-one", params={"id": server["key"]}) if brief else None
    fields: dict[str, Cell] = {
        "URL" if server["sandbox"] is None else "Command": code(server.get("runs")),
        "Tools": _tools(server),
        "This project": None if server["here"] else "does not have it",
        "Changed": code(", ".join(server["changed"])),
        "Withheld": code(", ".join(server["withheld"])),
        "Memory": _megabytes(sum(memory.get(process.get("pid"), 0) for process in server["processes"])),
        **(_container(server["container"]) if server.get("container") else _access(server["sandbox"])),
        "Denied": Text(text=waiting, tone="warn", link=link) if denied else None,
        "Last answer": _age(server["answered_at"]),
        "Last failure": _age(server["failed_at"]),
        "Last error": error,
    }
    return Card(
        title=server["key"],
        badge=_state(server),
        fields={name: value for name, value in fields.items() if value},
        link=link,
        actions=[
            Action(name=f"servers/{verb}", arguments={"server": server["key"]})
            for verb in _verbs(server, brief=brief)
        ],
    )


def _state(server: Json) -> Text:
    state = server["state"]
    if state == "failed" and server["error_code"] == "login_required":
        return Text(text="needs a login", tone="error")
    if state in ("running", "idle") and (server["error"] or server["denied"]):
        return Text(text=f"{state}, with {'a failure' if server['error'] else 'a denial'}", tone="warn")
    return Text(text=state, tone=_TONES.get(state, "muted"))


def _tools(server: Json) -> Cell:
    if server["known_tools"] is None:
        return "not listed yet"
    link = Link(surface="tools", params={"search": f"mcp__{server['id']}__"})
    return Text(text=str(server["known_tools"]), link=link if server["here"] and server["tools"] else None)


def _age(date: str | None) -> str | None:
    if date is None:
        return None
    seconds = int((datetime.now(UTC) - datetime.fromisoformat(date)).total_seconds())
    units = {"day": seconds // 86400, "hour": seconds // 3600, "minute": seconds // 60}
    return next((f"{count(number, unit)} ago" for unit, number in units.items() if number > 0), "just now")


def _verbs(server: Json, *, brief: bool) -> list[str]:
    is_enabled = server["state"] != "disabled"
    is_editable = server["key"] == server["id"]  # The host does not edit a project's config.
    has_grants = is_enabled and is_editable and bool(server["sandbox"])
    offered = {
        "restart": is_enabled,
        "grant": has_grants,
        "revoke": has_grants and not brief,
        "disable": is_editable and is_enabled,
        "enable": is_editable and not is_enabled,
    }
    return [verb for verb, applies in offered.items() if applies]


def _is_contained(server: Json) -> bool:
    return bool(server.get("container") and server["container"]["confined"])


def _container(container: Json) -> dict[str, Cell]:
    if not container["confined"]:
        return {"Sandbox": Text(text=f"off, and {'; '.join(container['openings'])}", tone="warn")}
    return {"Sandbox": "confined by its container", "Credentials": code("\n".join(container["credentials"]))}


def _access(sandbox: Json | bool | None) -> dict[str, Cell]:
    if sandbox is None:
        return {}
    if not isinstance(sandbox, dict):
        return {"Sandbox": Text(text="off: it can touch all that you can", tone="warn")}
    network = sandbox["network"]
    return {
        "Reads": code("\n".join(_granted(sandbox, "read"))),
        "Writes": code("\n".join(_granted(sandbox, "write"))) or "only its private home",
        "Network": code("\n".join(network)) if isinstance(network, list) else "any" if network else "none",
    }


def _granted(sandbox: Json, access: str) -> Iterator[str]:
    yield from sandbox[access]
    yield from (f"{path} (credentials)" for path in sandbox[f"{access}_credentials"])
    for project, grants in sandbox["projects"].items():
        yield from (f"{path} (in {project})" for path in grants[access])


def _process(process: Json, memory: Memory) -> Card:
    enforced = process["enforcement"]
    kinds = ("files", "unix_sockets", "signals", "network")
    fields: dict[str, Cell] = {
        "Memory": _megabytes(memory.get(process["pid"], 0)),
        "Limited": ", ".join(kind.replace("_", " ") for kind in kinds if enforced[kind]),
        "Open": ", ".join(kind.replace("_", " ") for kind in kinds if not enforced[kind]),
        "Reads": code("\n".join(enforced["read"])),
        "Writes": code("\n".join(enforced["write"])),
        "Hosts": code("\n".join(enforced["hosts"])),
    }
    return Card(
        title=f"Process {process['pid']}",
        badge=Text(text="confined", tone="ok")
        if enforced["confined"]
        else Text(text="unconfined", tone="warn"),
        fields={name: value for name, value in fields.items() if value},
    )


def _megabytes(size: int) -> str | None:
    return f"{size / 1e6:.0f} MB" if size else None
