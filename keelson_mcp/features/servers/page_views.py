"""Builds the views of the Servers page from the `status` report."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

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
    Row,
    Rows,
    Stat,
    Stats,
    Text,
    Tone,
    View,
)
from keelson_mcp.settings.variables import literal
from keelson_mcp.view_parts import clipped, code

Memory = Mapping[int, int]
"""Bytes, by pid."""

_TONES: dict[str, Tone] = {"running": "ok", "starting": "busy", "failed": "error"}
_ERROR_CHARACTERS = 240


def overview(status: Json, memory: Memory) -> Board:
    servers = status["servers"]
    running = sum(server["state"] == "running" for server in servers)
    stats = [
        Stat(label="Running", value=f"{running} of {len(servers)}", note="The rest start when called"),
        Stat(label="Tools", value=sum(server["tools"] for server in servers), note="From these servers"),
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
        empty="No servers yet. Add one with: keelson-mcp add ID -- COMMAND",
    )
    return Board(sections=[Stats(items=stats), *([Rows(items=rows)] if rows else []), *requests, cards])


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
        sections.append(Cards(title="What the kernel enforces", items=processes[:MAX_ITEMS]))
    sections[1:1] = _requests([server])
    return Board(sections=[*sections, Log(title="Log", text="\n".join(log)[-MAX_TEXT:] or "Nothing yet.")])


def _requests(servers: Sequence[Json]) -> list[Cards]:
    cards = [_request(server, denial) for server in servers for denial in server["denied"]]
    return [Cards(title="Waiting for your answer", items=cards[:MAX_ITEMS])] if cards else []


def _request(server: Json, denial: Json) -> Card:
    is_of_project = server["key"] != server["id"]  # The host does not edit a project's config.
    remedy: Cell = code(denial["grant"]) or "No grant can."
    if is_of_project and denial["options"]:
        where = "the project's .keelson/config.toml, then run keelson-mcp trust"
        remedy = f"Widen its sandbox ({shlex.join(denial['options'])}) in {where}."
    fields = {"Denied": code(denial["what"]), "Project": code(denial["project"]), "To allow it": remedy}
    fields["Take care"] = denial["warning"]
    return Card(
        title=server["key"],
        badge=Text(text="credentials" if denial["kind"] == "credential" else "denied", tone="warn"),
        fields={name: value for name, value in fields.items() if value},
        actions=[] if is_of_project else list(_answers(server, denial)),
    )


def _answers(server: Json, denial: Json) -> Iterator[Action]:
    def answer(name: str, options: Sequence[str], **more: str) -> Action:
        arguments = {"server": server["key"], "options": shlex.join(options), **more}
        return Action(name=f"sandbox/{name}", arguments=arguments)

    kind, options = denial["kind"], denial["options"]
    if kind == "project":
        yield answer("allow_here", options[:2], project=denial["project"])
    if denial["grant"]:
        yield answer("allow_credentials" if kind == "credential" else "allow", options[:2])
    # By its path, as in a client's form: `${project}` would silence every project.
    refused = [options[0] if options else "--read", literal(denial["path"])]
    yield answer("decline", options if kind == "network" else refused)


def _card(server: Json, memory: Memory, *, brief: bool) -> Card:
    error = server["error"]
    if brief and error:
        error = clipped(error, _ERROR_CHARACTERS)
    tools = Link(surface="tools", params={"search": f"mcp__{server['id']}__"})
    fields: dict[str, Cell] = {
        "Tools": Text(text=str(server["tools"]), link=tools),
        "Changed": code(", ".join(server["changed"])),
        "Withheld": code(", ".join(server["withheld"])),
        "Memory": _megabytes(sum(memory.get(process.get("pid"), 0) for process in server["processes"])),
        **(_container(server["container"]) if server.get("container") else _access(server["sandbox"])),
        "Last error": error,
    }
    return Card(
        title=server["key"],
        badge=Text(text=server["state"], tone=_TONES.get(server["state"], "muted")),
        fields={name: value for name, value in fields.items() if value},
        link=Link(surface="servers-one", params={"id": server["key"]}) if brief else None,
        actions=[Action(name="servers/restart", arguments={"server": server["key"]})]
        if server["state"] != "disabled"
        else [],
    )


def _is_contained(server: Json) -> bool:
    return bool(server.get("container") and server["container"]["confined"])


def _container(container: Json) -> dict[str, Cell]:
    if not container["confined"]:
        return {"Sandbox": Text(text=f"off, and {'; '.join(container['openings'])}", tone="warn")}
    return {"Sandbox": "confined by its container", "Credentials": code("\n".join(container["credentials"]))}


def _access(sandbox: Json | bool | None) -> dict[str, Cell]:
    if sandbox is None:
        return {"Runs": "elsewhere, behind a URL"}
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
