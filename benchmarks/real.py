"""The figures of `gateway`, with ten published servers.

    scripts/bench real

Every contender runs the same installed programs, with no `npx` or `uvx` in the way. The keys are dummies, and
the two tools that are called need no network. FastMCP is left out: it starts the servers again as it serves
requests, which takes minutes with these.
"""

from benchmarks.contenders import NPM_BIN, PEERS, Servers
from benchmarks.gateway import CONTENDERS, Use, compare

PYTHON_BIN = PEERS / "servers" / "bin"
SERVERS: Servers = {
    "filesystem": {
        "command": str(NPM_BIN / "mcp-server-filesystem"),
        "args": ["."],
        "sandbox": {"read": ["${project}"]},
    },
    "memory": {"command": str(NPM_BIN / "mcp-server-memory")},
    "github": {"command": str(NPM_BIN / "mcp-server-github")},
    "slack": {
        "command": str(NPM_BIN / "mcp-server-slack"),
        "env": {"SLACK_BOT_TOKEN": "none", "SLACK_TEAM_ID": "none"},
    },
    "brave": {"command": str(NPM_BIN / "mcp-server-brave-search"), "env": {"BRAVE_API_KEY": "none"}},
    "playwright": {"command": str(NPM_BIN / "playwright-mcp")},
    "notion": {"command": str(NPM_BIN / "notion-mcp-server")},
    "git": {"command": str(PYTHON_BIN / "mcp-server-git")},
    "time": {"command": str(PYTHON_BIN / "mcp-server-time")},
    "fetch": {"command": str(PYTHON_BIN / "mcp-server-fetch")},
}
USED: list[Use] = [
    ("time", "get_current_time", {"timezone": "UTC"}),
    ("filesystem", "list_directory", {"path": "."}),
]

if __name__ == "__main__":
    contenders = {name: start for name, start in CONTENDERS.items() if name != "FastMCP"}
    compare(contenders, SERVERS, USED, think_seconds=2)
