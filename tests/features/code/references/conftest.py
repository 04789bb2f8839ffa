import os
from dataclasses import replace

import pytest

from keelson_mcp import Host
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call


class Project:
    def __init__(self, host, root):
        self.host, self.root = host, root
        self.env = {"PATH": os.environ["PATH"], "HOME": str(root.with_name("user"))}
        self.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")

    def write(self, files):
        for name, content in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self, *names):
        return {name: (self.root / name).read_bytes().decode() for name in names}

    async def call(self, tool, **arguments):
        caller = replace(self.host.caller(self.root), env=self.env)
        return await self.host.core.executor.call(Call(f"mcp__code__{tool}", arguments, caller))

    async def symbol(self, name, **arguments):
        return (await self.call("symbol", name=name, **arguments))["structuredContent"]

    async def uses(self, name, **arguments):
        """Each list that is not empty, as `path:line`. A language server must have answered."""
        found = await self.symbol(name, **arguments)
        assert "resolved by the language server" in found["basis"], found["basis"]
        lists = (key for key in ("callers", "via_overrides", "unresolved") if found.get(key))
        return {key: " ".join(f"{use['path']}:{use['line']}" for use in found[key]) for key in lists}

    async def rename(self, name, new_name, **arguments):
        return text_of(await self.call("rename", name=name, new_name=new_name, **arguments))

    async def refusal(self, name, new_name, **arguments):
        with pytest.raises(Refusal) as caught:
            await self.rename(name, new_name, **arguments)
        return caught.value


@pytest.fixture
async def project(tmp_path):
    (root := tmp_path / "my pröject").mkdir()
    async with Host(tmp_path / "home") as host:
        yield Project(host, root)
