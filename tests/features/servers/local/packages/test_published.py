"""One package from each public registry, by way of this machine's own settings."""

import pytest

from tests.support.observe import server_status
from tests.support.programs import program


@pytest.mark.parametrize(
    ("command", "tool", "arguments", "expected"),
    [
        ("npx -y @modelcontextprotocol/server-memory@latest", "read_graph", {}, "entities"),
        ("uvx mcp-server-time@latest", "get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
    ],
    ids=["npx", "uvx"],
)
@pytest.mark.slow
def test_a_published_server_works_without_the_network(keelson, command, tool, arguments, expected):
    runner, *args = command.split()
    keelson.with_registries()
    keelson.configure({"a": {"command": program(runner), "args": args, "sandbox": {"network": False}}})
    keelson.data("update", "a")
    assert expected in keelson.connect().call(f"mcp__a__{tool}", **arguments)
    assert list(server_status(keelson, "a")["package"]) == [args[-1].removesuffix("@latest")]
