"""The product and its peers in scratch folders, and the memory that their processes hold."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from tests.support.keelson import Keelson, child
from tests.support.wire import HELLO, Wire

PEERS = Path(__file__).resolve().parents[1] / ".cache" / "bench"
"""Where `scripts/bench` installs them."""
NPM_BIN = PEERS / "npm" / "node_modules" / ".bin"
PROXY_BIN = PEERS / "proxies" / "bin"
START_SECONDS = 120

Servers = dict[str, dict[str, Any]]


class Scratch(Keelson):
    """The tests' scratch user, with the product's default settings, who can start other programs too."""

    def __init__(self, root: Path, servers: Servers) -> None:
        super().__init__(root)
        self.servers = servers
        self.log = self.root / "peers.log"
        self.env["FASTMCP_CHECK_FOR_UPDATES"] = "off"
        self.write_config(tomlkit.dumps({"http": {"port": 0}, "servers": servers}))
        entries = {
            id: {"command": entry["command"], "args": entry.get("args", []), "env": entry.get("env", {})}
            for id, entry in servers.items()
        }
        self.peer_config = self.root / "servers.json"
        self.peer_config.write_text(json.dumps({"mcpServers": entries}))

    def launch(self, command: list[str], **env: str) -> Wire:
        with self.log.open("ab") as log:
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, cwd=self.project, env=self.env | env
            )
        self.wires.append(Wire(process))
        return self.wires[-1]

    def memory_mb(self) -> float:
        return sum(map(proportional_kb, self.pids())) / 1024

    def pids(self) -> set[int]:
        """Of all that its clients started, and of the host if they started one."""
        roots = [wire.process.pid for wire in self.wires]
        if (self.home / "host.lock").exists():
            roots.append(self.pid())
        return set(_families(roots))


@contextlib.contextmanager
def scratch(servers: Servers) -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        place = Scratch(Path(root), servers)
        try:
            yield place
        except Exception:
            if place.log.exists():
                print(place.log.read_text(errors="replace")[-4000:], file=sys.stderr)
            raise
        finally:
            place.close()


def echoes(count: int) -> Servers:
    return {
        f"s{n}": child(Path(__file__).resolve().with_name("echo_server.py"), f"s{n}") for n in range(count)
    }


@dataclass(frozen=True)
class Agent:
    """A client that holds its whole tool list."""

    tools: list[dict[str, Any]]
    call: Callable[[str, str, dict[str, Any]], str]
    """Takes a server, its own name for a tool, and the arguments. The call must succeed."""


def through_host(place: Scratch) -> Agent:
    wire = place.connect()
    while True:
        tools = wire.tools()
        if all(any(tool["name"].startswith(f"mcp__{id}__") for tool in tools) for id in place.servers):
            return Agent(tools, lambda id, tool, arguments: wire.call(f"mcp__{id}__{tool}", **arguments))
        # A list waits only so long for a server that was never seen. The rest is announced.
        wire.hear("tools/list_changed")
        wire.notifications.clear()


def through_rust_proxy(place: Scratch) -> Agent:
    """mcp-compressor, which lists a few tools of its own for each server."""
    wire = place.launch([str(PROXY_BIN / "mcp-compressor"), "--config", str(place.peer_config)])

    def call(id: str, tool: str, arguments: dict[str, Any]) -> str:
        return wire.call(wrappers[id], tool_name=tool, tool_input=arguments)

    tools = _open([wire])
    names = {tool["name"] for tool in tools}
    wrappers = {id: "invoke_tool" if "invoke_tool" in names else f"{id}_invoke_tool" for id in place.servers}
    return Agent(tools, call)


def through_fastmcp(place: Scratch) -> Agent:
    """FastMCP's proxy, on its defaults but for the noise."""
    proxy = f"create_proxy({place.peer_config.read_text()}).run(show_banner=False, log_level='ERROR')"
    wire = place.launch(
        [str(PROXY_BIN / "python"), "-c", f"from fastmcp.server import create_proxy; {proxy}"]
    )

    def call(id: str, tool: str, arguments: dict[str, Any]) -> str:
        return wire.call(f"{id}_{tool}" if len(place.servers) > 1 else tool, **arguments)

    return Agent(_open([wire]), call)


def directly(place: Scratch) -> Agent:
    """The client starts all of its servers at once."""
    wires = {
        id: place.launch([entry["command"], *entry.get("args", [])], **entry.get("env", {}))
        for id, entry in place.servers.items()
    }
    return Agent(_open(list(wires.values())), lambda id, tool, arguments: wires[id].call(tool, **arguments))


def _open(wires: list[Wire]) -> list[dict[str, Any]]:
    """Open the connections side by side, and return all their tools."""
    openings, lists = {wire: wire.send("initialize", HELLO) for wire in wires}, {}
    for wire, opening in openings.items():
        assert "result" in wire.reply(opening, START_SECONDS)
        wire.notify("notifications/initialized")
        lists[wire] = wire.send("tools/list")
    return [tool for wire, id in lists.items() for tool in wire.reply(id, START_SECONDS)["result"]["tools"]]


def _families(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        yield pid
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                yield from _families(map(int, listing.read_text().split()))


def proportional_kb(pid: int) -> int:
    """A process that has ended holds nothing. One that cannot be read is an error, not a saving."""
    try:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    except (FileNotFoundError, ProcessLookupError):
        return 0
