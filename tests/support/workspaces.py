"""Real workspaces in a scratch home, used without the engine."""

import contextlib
import os
import secrets
import subprocess

from keelson_mcp.contract.caller import Caller
from keelson_mcp.features.workflows.engine.logs import LogKey, RunLogs
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.format.substitution import TemplateValues
from keelson_mcp.features.workflows.node_context import NodeContext
from keelson_mcp.features.workflows.workspace.factory import WorkspaceFactory
from keelson_mcp.host import Host
from keelson_mcp.projects.detect import find_project


def workflow(*nodes, **top):
    nodes = nodes or [{"id": "n", "bash": "true"}]
    return Workflow.model_validate({"name": "try", "description": "A test.", "nodes": nodes, **top})


class WorkspaceHarness:
    def __init__(self, root, host):
        self.root, self.host, self.reported, self.opened = root, host, [], []
        self.user, self.project = root / "user", root / "my project"
        self.user.mkdir()
        self.project.mkdir()
        (self.user / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
        self.env = {"HOME": str(self.user), "PATH": "/usr/bin:/bin", "API_KEY": "the-callers-key"}
        self.factory = WorkspaceFactory(host.core)

    def configure(self, text):
        self.host.home.config.write_text(f'vault.backend = "file"\n{text}')
        self.host.core.settings.reload()
        assert self.host.core.settings.error is None

    def git(self, *words, cwd=None):
        done = subprocess.run(
            ["git", *words], cwd=cwd or self.project, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self):
        self.git("init", "-q", "-b", "main")
        self.git("add", ".")
        self.git("commit", "-q", "--allow-empty", "-m", "work")

    def caller(self, cwd=None):
        return Caller("client", "test", find_project(cwd or self.project), self.env)

    async def open(self, definition=None, cwd=None, id=None, **options):
        workspace = await self.factory.open(
            id or secrets.token_hex(8), definition or workflow(), self.caller(cwd), **options
        )
        self.opened.append(workspace)
        return workspace

    def context(self, workspace, definition, **values):
        def report(kind, text):
            self.reported.append((kind, text))

        return NodeContext(
            self.host.core,
            "run",
            definition,
            definition.nodes[-1],
            TemplateValues(**values),
            workspace,
            None,
            report,
            log=RunLogs(self.host.home.root / "node-logs", self.host.core.redactor).start(LogKey("last")),
        )

    async def bash(self, source, workspace=None, seconds=60, **values):
        """Run it as a node that depends on each of `outputs`."""
        ids = list(values.get("outputs", ()))
        nodes = [{"id": id, "bash": "true"} for id in ids]
        definition = workflow(*nodes, {"id": "last", "bash": source, "depends_on": ids})
        workspace = workspace or await self.open(definition)
        return (await workspace.bash(self.context(workspace, definition, **values), source, seconds)).output

    async def script(self, script, runtime, files=None, **values):
        definition = workflow({"id": "n", "script": script, "runtime": runtime}, files=files or {})
        workspace = await self.open(definition)
        return (await workspace.script(self.context(workspace, definition, **values))).output


@contextlib.asynccontextmanager
async def open_harness(root):
    async with Host(root / "home") as host:
        bench = WorkspaceHarness(root, host)
        bench.configure("")
        try:
            yield bench
        finally:
            for workspace in bench.opened:
                await workspace.close(False)


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.chmod(path, 0o755)
