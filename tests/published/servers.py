"""The entries of `servers.toml`, whose header explains the keys."""

import json
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Server:
    id: str
    package: str
    version: str
    does: str
    command: list[str]
    calls: list[list]
    questions: int
    as_root: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)
    also_write: bool = False
    python_312: bool = False
    service: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    earlier: list[list] = field(default_factory=list)
    settles: list | None = None
    leaves: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    varies: list[str] = field(default_factory=list)
    ignores: list[str] = field(default_factory=list)
    operator: list[str] = field(default_factory=list)
    afterwards: list[str] = field(default_factory=list)
    disclosed: dict | None = None

    @property
    def entry(self):
        """As a client's config has it."""
        program, *args = self.command + (self.as_root if os.geteuid() == 0 else [])
        return {"command": program, "args": args, "env": self.env}

    @property
    def matches(self):
        """Whether the import's plan and at most one answer are enough for the same results."""
        return self.questions <= 1 and not self.operator and not self.disclosed

    @property
    def outcome(self):
        """In the words of `docs/compatibility.md`."""
        if self.disclosed:
            return f"Differs, and the plan says so: {self.disclosed['how']}"
        steps = [f"`keelson-mcp {command}`" for command in self.operator]
        if self.questions:
            steps.append("one question" if self.questions == 1 else f"{self.questions} questions")
        if self.also_write:
            steps[-1] += ", allowing writes too"
        same = f"Same after {' and '.join(steps)}" if steps else "Same"
        return f"{same}. Its file is kept by the host until `disconnect`" if self.afterwards else same


def filled(value, places):
    """A copy of any JSON value, with each `{name}` of `places` replaced."""

    def place(found):
        return json.dumps(str(places[found[1]]))[1:-1] if found[1] in places else found[0]

    return json.loads(re.sub(r"\{([\w-]+)\}", place, json.dumps(value)))


_TABLES = tomllib.loads(Path(__file__).with_name("servers.toml").read_text("utf-8"))
SERVERS = [Server(id, **table) for id, table in _TABLES.items()]
