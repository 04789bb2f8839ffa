"""The bytes that reach the model for a task of 50 calls on real servers, with and without a script.

    scripts/bench scripts

The task: of 48 modules of Python's standard library, find the five that define the most functions, and save
them in the knowledge graph. No model runs. Both ways make the same calls, and must reach the same answer.
"""

import json
import re
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks import rounds
from benchmarks.contenders import NPM_BIN, Servers, scratch
from tests.support.wire import Wire, text_of

FILES = 48
RUN_SCRIPT = "mcp__host__run_script"
SERVERS: Servers = {
    "filesystem": {
        "command": str(NPM_BIN / "mcp-server-filesystem"),
        "args": ["."],
        "sandbox": {"read": ["${project}"]},
    },
    "memory": {
        "command": str(NPM_BIN / "mcp-server-memory"),
        "env": {"MEMORY_FILE_PATH": "${project}/memory.jsonl"},
        "sandbox": {"write": ["${project}"]},
    },
}
SCRIPT = r"""
import re
listing = await call("mcp__filesystem__list_directory", {"path": "lib"})
counts = []
for line in listing["content"].splitlines():
    name = line.removeprefix("[FILE] ")
    file = await call("mcp__filesystem__read_text_file", {"path": "lib/" + name, **OPTIONS})
    counts.append([len(re.findall(r"(?m)^ *def ", file["content"])), name])
top = sorted(counts, reverse=True)[:5]
entities = [{"name": name, "entityType": "module", "observations": [f"{n} functions"]} for n, name in top]
await call("mcp__memory__create_entities", {"entities": entities})
top
"""


class Context:
    """A client that counts what a conversation would hold: each call's name, arguments and result text."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.bytes = 0

    def call(self, name: str, **arguments: object) -> str:
        result = self.wire.result(name, **arguments)
        assert not result.get("isError"), result
        self.bytes += len((name + json.dumps(arguments) + text_of(result)).encode())
        return text_of(result)


def call_by_call(context: Context, options: dict[str, int]) -> Any:
    counts = []
    for line in context.call("mcp__filesystem__list_directory", path="lib").splitlines():
        name = line.removeprefix("[FILE] ")
        text = context.call("mcp__filesystem__read_text_file", path=f"lib/{name}", **options)
        counts.append([len(re.findall(r"(?m)^ *def ", text)), name])
    top = sorted(counts, reverse=True)[:5]
    entities = [{"name": name, "entityType": "module", "observations": [f"{n} functions"]} for n, name in top]
    context.call("mcp__memory__create_entities", entities=entities)
    return top


def in_a_script(context: Context, options: dict[str, int]) -> Any:
    [definition] = (tool for tool in context.wire.tools() if tool["name"] == RUN_SCRIPT)
    context.bytes += len(json.dumps(definition))
    return json.loads(context.call(RUN_SCRIPT, code=SCRIPT.replace("OPTIONS", repr(options))))


def measure(options: dict[str, int]) -> list[str]:
    answers, sizes = [], []
    for way in (call_by_call, in_a_script):
        with scratch(SERVERS) as place:
            config = tomlkit.parse(place.config.read_text())
            place.write_config(tomlkit.dumps({**config, "expose": {"scripts": True}}))
            (place.project / "lib").mkdir()
            for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:FILES]:
                shutil.copy(module, place.project / "lib")
            context = Context(place.connect())
            answers.append(way(context, options))
            sizes.append(context.bytes)
    assert answers[0] == answers[1], answers
    return [f"{sizes[0]:,}", f"{sizes[1]:,}", f"{sizes[0] / sizes[1]:.0f}x"]


def main() -> None:
    rows = [["Whole files", *measure({})], ["The first 40 lines of each", *measure({"head": 40})]]
    rounds.table(["What is read", "Call by call, bytes", "In a script, bytes", "Times fewer"], rows)


if __name__ == "__main__":
    main()
